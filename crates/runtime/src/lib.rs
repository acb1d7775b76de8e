//! One sandbox on the host: its root, bundle, runsc, shim and output, and the check of all that against the records.

mod audit;
mod bundle;
mod capacity;
pub mod check;
pub mod host_dirs;
mod kept;
mod machine;
pub mod output;
pub mod output_pin;
mod root;
mod runsc;
pub mod shim;
mod usage;

pub use capacity::Budget;
pub use machine::Machine;
