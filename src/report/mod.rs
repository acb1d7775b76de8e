//! What the node says about itself: to its control plane, its monitoring, systemd and `holdfast status`.

pub mod control_plane;
pub mod log;
pub mod metrics;
pub mod status;
pub mod systemd;
mod warnings;
