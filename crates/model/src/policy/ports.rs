//! The ports that egressd takes over.

pub const DNS_PORT: u16 = 53;
pub const HTTPS_PORT: u16 = 443;
/// The ports that a domain rule grants, unless it names one.
pub const WEB_PORTS: [u16; 2] = [80, HTTPS_PORT];
