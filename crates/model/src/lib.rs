//! What holdfast knows and decides. Pure: no system call but the reading of a file that it is asked to parse.

pub mod capability;
pub mod cgroup;
pub mod config;
pub mod confinement;
pub mod dialect;
pub mod image;
pub mod name;
pub mod network;
pub mod owner;
pub mod policy;
pub mod profile;
pub mod sandbox;
pub mod secret;
pub mod snapshot;
