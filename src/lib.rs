//! holdfast proves what its host can enforce, and runs gVisor sandboxes under those limits.
//!
//! ```text
//! probe, self-test ─> ledger ─> snapshot ─> control plane, status
//!                        │
//! request ───────────> admit ─> enforce ─> verify ─> (loss) stop
//! ```
//!
//! This crate is the outside of the product: its commands, RPCs, status and metrics. The rest is in
//! `crates/`. No crate is an interface of the product; they exist for the binary.

mod api;
pub mod cli;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod loader;
mod log;
mod metrics;
mod status;
mod systemd;
