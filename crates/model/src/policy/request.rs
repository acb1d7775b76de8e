//! One request rule: a method, a name and a path.

use std::{fmt, str::FromStr};

use base::text::quoted;
use serde::{Deserialize, Serialize};

use super::{DomainRule, path::Path, text::stored_as_text};

/// With the limit on rules, this bounds the work of judging one request.
const MAX_PATTERN_BYTES: usize = 512;
const ANY_METHOD: &str = "*";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RequestRule {
    pub domain: DomainRule,
    /// As it was written, and as it is read.
    written: String,
    pattern: Path,
    method: String,
}

stored_as_text!(RequestRule);

impl RequestRule {
    /// `path` is `None` if it can be read in two ways, which matters to no rule for every path.
    pub fn allows(&self, method: &str, path: Option<&Path>) -> bool {
        let is_its_method =
            [method, ANY_METHOD].contains(&&*self.method) || (method, &*self.method) == ("HEAD", "GET");
        is_its_method && (self.pattern.matches_all() || path.is_some_and(|path| path.matches(&self.pattern)))
    }
}

impl FromStr for RequestRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |why: &str| format!("{} is not a request rule: {why}", quoted(text));
        let [method, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(invalid("write METHOD NAME/PATH, as in 'GET example.com/simple/*'"));
        };
        if method != ANY_METHOD && !(method.len() <= 20 && method.bytes().all(|b| b.is_ascii_alphabetic())) {
            return Err(invalid("give one method, or * for any"));
        }
        if target.contains("://") {
            return Err(invalid("leave the scheme out; a rule holds for both HTTP and HTTPS"));
        }
        if target.contains('?') {
            return Err(invalid("the query is not judged, so leave it out"));
        }
        let (name, written) = target.find('/').map_or((target, "/"), |at| target.split_at(at));
        if name.is_empty() {
            return Err(invalid("put the host's name before the path"));
        }
        if name.contains(':') {
            return Err(invalid("it holds for ports 80 and 443, and can name no other"));
        }
        if written.len() > MAX_PATTERN_BYTES {
            return Err(invalid("its path is over the limit of 512 bytes"));
        }
        Ok(Self {
            domain: name.parse()?,
            pattern: Path::read(written).map_err(invalid)?,
            written: written.into(),
            method: method.to_ascii_uppercase(),
        })
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.domain, self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_as_people_write_them() {
        let read = |text: &str| text.parse::<RequestRule>().map(String::from);
        assert_eq!(read(" get  API.test/A/* ").unwrap(), "GET api.test/A/*");
        assert_eq!(read("* *.api.test").unwrap(), "* *.api.test/");
        for (text, cause) in [
            ("api.test/x", "write METHOD"),
            ("GET,POST api.test/x", "one method"),
            ("GET https://api.test/x", "scheme"),
            ("GET api.test/x?y", "query"),
            ("GET api.test:8443/x", "ports 80 and 443"),
            ("GET api.test/a/../b", "only dots"),
            ("GET /x", "host's name"),
        ] {
            assert!(read(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
