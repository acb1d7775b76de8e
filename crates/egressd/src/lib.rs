//! egressd: controlled DNS, the gatekeeper for what a strict policy allows by name, and the
//! writer of the egress log.
//!
//! It parses bytes from untrusted code, so it is a process of its own, with no privileges. Its
//! listeners are in the gateway's namespace and its outgoing connections start from the host's.
//! It keeps nothing that the agent cannot give it again, and while it is down its ports are closed.
//! All that it holds is counted against one sandbox's allowances, in [`tenant`].

mod call;
mod control;
mod daemon;
pub mod dns;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod grants;
mod http;
mod inspect;
mod intake;
mod keys;
pub mod log;
mod packets;
mod plain;
mod proxy;
mod race;
mod relay;
mod splice;
mod supervisor;
mod tenant;
mod ties;
mod tls;
mod tuning;

pub use control::TEST_ZONE;
pub use daemon::run;
pub use keys::Keys;
pub use supervisor::Supervisor;
pub use tls::client_hello;
