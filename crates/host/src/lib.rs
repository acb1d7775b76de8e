//! The only code that touches cgroups, mounts, loop devices, netlink and namespaces.
//!
//! Everything here blocks, so async code calls it through [`base::blocking`]. An error that has a
//! known remedy carries a [`base::Fault`] in its chain.

pub mod blanks;
pub mod cgroup;
pub mod clock;
pub mod containers;
pub mod crypto;
pub mod disk;
pub mod facts;
pub mod fingerprint;
pub mod hardware;
pub mod jail;
pub mod kvm;
pub mod layout;
pub mod mount;
pub mod network;
pub mod pem;
pub mod process;
pub mod proxy;
mod short_names;
pub mod shortage;
mod sys;
pub mod tool;
pub mod view;
