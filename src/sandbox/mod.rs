//! Sandboxes. There is one way to make one, for users and self-tests alike:
//!
//! ```text
//! request ─> Spec ─> admit ─> record ─> cgroup, root, network ─> boot ─> verify ─> start ─> audit
//! ```
//!
//! The record is written before anything is made, and names all that will be, so cleaning up
//! needs nothing else, whenever the agent died.

mod admit;
mod allocations;
mod archive;
mod audit;
mod beginning;
mod bundle;
mod capacity;
pub mod check;
pub mod collect;
pub mod lease;
mod machine;
mod manager;
pub mod mounts;
pub mod outbox;
pub mod output;
pub mod output_pin;
mod pool;
mod record;
mod retention;
mod root;
mod runsc;
pub mod session;
pub mod shim;
mod spec;
mod standby;
mod supervise;
mod tally;
mod teardown;

pub use admit::{CreateError, Order};
pub use allocations::Claim;
pub use archive::Archive;
pub use capacity::Budget;
pub use machine::Machine;
pub use manager::{LookupError, Manager};
pub use record::{Diagnostic, Ending, Environment, Phase, Record};
pub use runsc::SIDECARS;
pub use spec::{Amounts, DEFAULT_SECRET_MODE, Handover, MAX_SECRET_BYTES, Request, Spec, check_command};
pub use supervise::Sandbox;
pub use teardown::teardown;
