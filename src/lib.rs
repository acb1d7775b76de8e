//! holdfast proves what its host can enforce, and runs gVisor sandboxes under those limits.
//!
//! ```text
//! probe, self-test ─> ledger ─> snapshot ─> control plane, status
//!                        │
//! request ───────────> admit ─> enforce ─> verify ─> (loss) stop
//! ```
//!
//! Each module imports only from those listed above it. The product's interfaces are its
//! commands, files and RPCs; this library exists for the binary and is not one of them.

// Pure: no system calls beyond reading the file that they are asked to parse.
mod input;

mod capability;

mod policy;

mod profile;

mod dialect;

mod config;

mod crypto;

// The machine.
mod host;

mod store;

mod image;

mod egressd;

pub mod guest;

mod sandbox;

mod probe;

// The outside.
mod node;

mod upkeep;

mod warm_pool;

mod wire;

mod report;

mod api;

mod loader;

pub mod cli;

#[cfg(any(test, fuzzing))]
pub mod fuzz;
