//! What the node says about itself: to its control plane, and to `holdfast status`.

pub mod control_plane;
pub mod status;
mod summary;
