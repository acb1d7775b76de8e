//! What the node may claim and what it may admit. Pure: the clock is passed in.

pub mod admission;
pub mod audit_schedule;
mod catalogue;
mod extension;
mod feature;
mod ledger;
mod observation;
#[cfg(test)]
mod properties;

pub use catalogue::{Key, Platform, Provider};
pub use extension::{Extension, MAX_EXTENSIONS};
pub use feature::Feature;
pub use ledger::{Finding, Identity, Ledger, Now, RECOVERY_GAP};
pub use observation::{Evidence, Observation, Reason, RuntimeIdentity, Snapshot, State};
