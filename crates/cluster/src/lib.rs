//! What the node tells its control plane and Kubernetes, and what it takes from them.

pub mod control_plane;
pub mod kubelet;
pub mod kubernetes;
