//! What a sandbox was asked to be, and what is stored about it.

mod kind;
pub mod lease;
pub mod lifetime;
pub mod mounts;
pub mod outbox;
pub mod outputs;
mod phase;
pub mod ports;
mod record;
pub mod retention;
mod setup;
mod spec;
pub mod usage;
mod verdict;

pub use kind::{Allocation, Environment, Kind};
pub use lifetime::Lifetime;
pub use phase::{Diagnostic, EndReason, Ending, Phase, Processes};
pub use record::Record;
pub use setup::Setup;
pub use spec::{
    Amounts, DEFAULT_SECRET_MODE, Handover, MAX_SECRET_BYTES, Payload, Request, SYSTEM_PATH, Spec,
    check_command,
};
pub use usage::Usage;
pub use verdict::{BootFault, Exit};
