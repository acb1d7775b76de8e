//! What the node may claim and what it may admit. Pure: the clock is passed in.

pub mod admission;
mod catalogue;
mod extension;
mod ledger;
mod observation;
#[cfg(test)]
mod properties;
pub mod vigil;

pub use catalogue::{Key, Platform, Provider};
pub use extension::{Extension, MAX_EXTENSIONS};
pub use ledger::{Fault, Finding, Identity, Ledger, Now, RECOVERY_GAP, RuntimeIdentity};
pub use observation::{Evidence, Observation, Reason, Snapshot, State};
