//! One domain rule: a name, or `*.` and a name, and perhaps a port.

use std::{fmt, str::FromStr};

use base::text::quoted;
use idna::uts46::{AsciiDenyList, DnsLength, Hyphens, Uts46};
use serde::{Deserialize, Serialize};

use super::{DNS_PORT, WEB_PORTS, text::stored_as_text};

/// Held as lower-case ASCII, with international names in Punycode.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DomainRule(String);

impl DomainRule {
    /// `name` is in lower case, with no trailing dot.
    pub fn matches(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(suffix) => name.len() > suffix.len() && name.ends_with(suffix),
            None => name == self.0,
        }
    }

    /// `None` for a wildcard.
    pub fn exact(&self) -> Option<&str> {
        (!self.0.starts_with('*')).then_some(&self.0)
    }

    /// Without any `*.`.
    pub fn base(&self) -> &str {
        self.0.trim_start_matches("*.")
    }

    /// Whether it matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.matches(&other.0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }
}

/// A name as a client sends it, in the form that rules match; `None` if it is no host name.
pub fn host_name(sent: &[u8]) -> Option<String> {
    let name = str::from_utf8(sent.strip_suffix(b".").unwrap_or(sent)).ok()?;
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then(|| name.to_ascii_lowercase())
}

impl FromStr for DomainRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |why: &str| Err(format!("{} is not a domain rule: {why}", quoted(text)));
        let trimmed = text.trim();
        let (wildcard, name) = trimmed.strip_prefix("*.").map_or(("", trimmed), |name| ("*.", name));
        let name = name.strip_suffix('.').unwrap_or(name);
        let an_address = "it is an address; use a CIDR rule for that";
        if name.is_empty() {
            return invalid("it is empty");
        }
        if name.parse::<ipnet::IpNet>().is_ok()
            || name.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok()
        {
            return invalid(an_address);
        }
        if name.contains(['/', ':', '@', '?', '#']) {
            return invalid(
                "give the name alone, with no scheme or path; only an allowed domain may have a :PORT",
            );
        }
        if name.contains(',') {
            return invalid("give one name in each rule; a flag can be repeated");
        }
        if name.starts_with('.') {
            return invalid("for the names below a domain, write *. before it, as in *.example.com");
        }
        if name.contains('*') {
            return invalid("a wildcard is written as *. at the start, as in *.example.com");
        }
        let ascii =
            Uts46::new().to_ascii(name.as_bytes(), AsciiDenyList::EMPTY, Hyphens::Allow, DnsLength::Verify);
        let Ok(ascii) = ascii else {
            return invalid("a name is at most 253 bytes, in valid labels of 1 to 63 bytes");
        };
        // The rest is checked after encoding, which turns full-width digits and asterisks into ASCII.
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !ascii.split('.').all(|label| label.chars().all(plain) && label.trim_matches('-') == label) {
            return invalid("a label holds letters, digits, underscores and inner hyphens only");
        }
        if ascii.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit())) {
            return invalid(an_address);
        }
        Ok(Self(format!("{wildcard}{ascii}")))
    }
}

impl TryFrom<String> for DomainRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for DomainRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `NAME`, which grants the web's two ports, or `NAME:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NameRule {
    pub domain: DomainRule,
    pub port: Option<u16>,
}

stored_as_text!(NameRule);

impl NameRule {
    pub fn ports(&self) -> &[u16] {
        self.port.as_ref().map_or(&WEB_PORTS, std::slice::from_ref)
    }
}

impl From<DomainRule> for NameRule {
    fn from(domain: DomainRule) -> Self {
        Self { domain, port: None }
    }
}

/// One TCP port that a rule can grant by a name, or on the node.
pub fn one_port(text: &str) -> Result<u16, String> {
    match text.trim().parse() {
        Ok(DNS_PORT) => Err(format!("port {DNS_PORT} always goes to the sandbox's own DNS")),
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("{} is not one port from 1 to 65535", quoted(text))),
    }
}

impl FromStr for NameRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':').filter(|(_, port)| !port.contains([':', '/', '@'])) {
            Some((name, port)) => Ok(Self { domain: name.parse()?, port: Some(one_port(port)?) }),
            None => text.parse::<DomainRule>().map(Self::from),
        }
    }
}

impl fmt::Display for NameRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.domain.fmt(f)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_normalized() {
        for (text, rule) in [
            (" API.Test. ", "api.test"),
            ("*.Bücher.test", "*.xn--bcher-kva.test"),
            ("faß.test", "xn--fa-hia.test"),
            ("r3---sn.test", "r3---sn.test"),
            ("localhost", "localhost"),
        ] {
            assert_eq!(text.parse::<DomainRule>().unwrap().to_string(), rule);
        }
    }

    #[test]
    fn a_name_may_have_one_port() {
        assert_eq!(" DB.test. : 5432".parse::<NameRule>().unwrap().to_string(), "db.test:5432");
        for (text, cause) in [
            ("db.test:53", "own DNS"),
            ("db.test:0", "not one port"),
            ("db.test:1-2", "not one port"),
            ("192.0.2.1:22", "CIDR rule"),
            ("2001:db8::1", "CIDR rule"),
            ("https://db.test:22", "no scheme"),
        ] {
            assert!(text.parse::<NameRule>().unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_name_is_refused() {
        let long = "a".repeat(64);
        for text in [
            "",
            "*",
            "*.",
            "a..test",
            "a.test..",
            "a b.test",
            "-a.test",
            "a%b.test",
            "a.*.test",
            "＊.test",
            "https://a.test",
            "a.test:443",
            "192.0.2.1",
            "１９２.０.２.１",
            "[::1]",
            "a\".test",
            &long,
        ] {
            assert!(text.parse::<DomainRule>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_wildcard_keeps_to_label_boundaries_and_skips_the_apex() {
        let rule: DomainRule = "*.api.test".parse().unwrap();
        let names =
            ["x.api.test", "y.x.api.test", "api.test", "myapi.test", "api.test.other.test", ".api.test"];
        assert_eq!(names.map(|name| rule.matches(name)), [true, true, false, false, false, false]);
    }
}
