//! A port of a sandbox, and where it is reached from outside. Pure.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    str::FromStr,
};

use base::text::quoted;
use serde::{Deserialize, Serialize};

/// Each is a listener of the agent's.
pub const MAX_PUBLISHED: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    /// With port 0, any that is free.
    pub from: SocketAddr,
    /// On the sandbox's loopback.
    pub to: u16,
}

impl FromStr for Forward {
    type Err = String;

    /// `[[ADDRESS:]PORT:]PORT`, as Docker and kubectl have it.
    fn from_str(text: &str) -> Result<Self, String> {
        let ports = text.trim().trim_end_matches("/tcp");
        if ports.ends_with("/udp") {
            return Err("only TCP can be forwarded".into());
        }
        let (from, to) = ports.rsplit_once(':').unwrap_or((ports, ports));
        let (address, from) = from.rsplit_once(':').unwrap_or(("localhost", from));
        let address = match address {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            address => address.trim_matches(['[', ']']).parse().ok(),
        };
        let from = if from.is_empty() { Some(0) } else { from.parse().ok() };
        match (address, from, to.parse()) {
            (Some(address), Some(from), Ok(to @ 1..)) => {
                Ok(Self { from: SocketAddr::new(address, from), to })
            }
            _ => Err(format!(
                "{} must be [ADDRESS:]PORT:PORT, with the sandbox's port last, such as 8080:80",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.from, self.to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_on_loopback_unless_it_says_otherwise() {
        let read = |text: &str| text.parse::<Forward>().map(|forward| forward.to_string());
        for (text, meaning) in [
            ("8080:80/tcp", "127.0.0.1:8080:80"),
            ("80", "127.0.0.1:80:80"),
            (":80", "127.0.0.1:0:80"),
            ("0.0.0.0::80", "0.0.0.0:0:80"),
            ("[::1]:1:2", "[::1]:1:2"),
        ] {
            assert_eq!(read(text).unwrap(), meaning);
        }
        assert!(
            ["", "80:0", "1-2:1-2", "a.test:1:2", "1:2/udp", "127.0.0.1:80"]
                .iter()
                .all(|text| read(text).is_err())
        );
    }
}
