//! One sandbox on the host: its root, bundle, runsc, shim and output, and the check of all that against the records.

mod audit;
mod bundle;
mod capacity;
mod capture;
pub mod check;
pub mod egress;
pub mod host_dirs;
mod kept;
mod machine;
pub mod output;
pub mod output_pin;
mod outputs;
pub mod pause;
mod root;
mod runsc;
pub mod shim;
mod usage;

pub use capacity::Budget;
pub use capture::{Captured, Wish};
pub use machine::Machine;
