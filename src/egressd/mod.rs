//! egressd: controlled DNS, and the gatekeeper for ports 80 and 443 under a strict policy.
//!
//! It parses bytes from untrusted code, so it is a process of its own, with no privileges. Its
//! listeners are in the gateway's namespace and its outgoing connections start from the host's.
//! It keeps nothing that the agent cannot give it again, and while it is down its ports are closed.

mod control;
mod daemon;
pub mod dns;
mod gate;
mod http;
mod relay;
mod supervisor;
mod tenant;
mod tls;
mod upstream;

pub use control::TEST_ZONE;
pub use daemon::run;
pub use supervisor::Supervisor;
pub use tls::client_hello;
