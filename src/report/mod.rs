//! What the node says about itself: to its control plane, Kubernetes, its monitoring, systemd and `holdfast status`.

mod backoff;
mod complaint;
pub mod control_plane;
pub mod kubernetes;
pub mod log;
pub mod metrics;
pub mod status;
pub mod systemd;
mod warnings;
