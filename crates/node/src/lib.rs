//! The agent's core. There is one way to make a sandbox, for users, the warm pool and self-tests alike:
//!
//! ```text
//! request ─> admit ─> record ─> cgroup, root, network ─> boot ─> verify ─> start ─> audit ─> end ─> release
//! ```
//!
//! The record is written before anything is made, and names all that will be, so cleaning up
//! needs nothing else, whenever the agent died.
//!
//! These are the long-lived tasks:
//!
//! - [`admission`] is one task with a bounded queue. It decides, and does no I/O.
//! - Each sandbox has a [`driver`], which owns its state and carries out what the pure [`lifecycle`]
//!   asks for. Commands go in through a [`Sandbox`], and its record comes out by a watch channel.
//! - Each provider of [`probe`] has a task that writes findings into the shared ledger.
//! - [`upkeep`] and [`warm_pool`] do the chores.
//!
//! The first two reach the machine only through [`facilities::Host`], so [`histories`] can run them
//! against a simulated one.

mod admission;
mod allocations;
mod archive;
mod assembly;
mod consistency;
mod counters;
mod disowning;
mod driver;
mod extension;
mod facilities;
#[cfg(test)]
mod histories;
pub mod image_cache;
mod lifecycle;
mod pausing;
mod policies;
mod pool;
pub mod ports;
pub mod probe;
mod real_host;
mod registry;
mod results;
mod sandbox;
pub mod secrets;
pub mod session;
pub mod snapshots;
mod standby;
pub mod store;
pub mod upkeep;
mod visits;
pub mod warm_pool;
mod writer;

pub use admission::{Admission, CreateError, Order, Placed, QueuePlace};
pub use allocations::AllocationRequest;
pub use assembly::{Node, named, require_root};
pub use consistency::teardown;
pub use extension::ExtendError;
pub use policies::PolicyError;
pub use pool::{Pool, pools};
pub use registry::{LookupError, Registry};
pub use sandbox::Sandbox;
pub use visits::Visit;
