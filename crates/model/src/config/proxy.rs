//! The address of an HTTP proxy.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::values::host_and_port;

/// Its password is shown nowhere.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    /// `HOST:PORT`.
    pub address: String,
    pub port: u16,
    /// `USER:PASSWORD`.
    pub login: Option<Vec<u8>>,
}

impl FromStr for Proxy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "write http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT";
        let rest = text.strip_prefix("http://").ok_or(FORM)?.trim_end_matches('/');
        let (login, address) =
            rest.rsplit_once('@').map_or((None, rest), |(login, address)| (Some(login), address));
        let address = host_and_port(address).map_err(|_| FORM)?;
        let port = address.rsplit(':').next().and_then(|port| port.parse().ok()).ok_or(FORM)?;
        Ok(Self { address, port, login: login.map(|login| percent_decode_str(login).collect()) })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}
