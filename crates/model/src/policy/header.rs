//! A header that egressd adds to the requests for one name, and the values of such headers.

use std::{collections::BTreeMap, fmt, str::FromStr};

use base::text::quoted;
use serde::{Deserialize, Serialize};

use super::{DomainRule, text::stored_as_text};
use crate::secret::{self, SecretKey};

/// In all. Servers commonly refuse a head that is larger.
const MAX_VALUE_BYTES: usize = 16 << 10;
/// These say where a request goes and where it ends.
const FRAMING: [&str; 9] = [
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "keep-alive",
    "upgrade",
    "te",
    "trailer",
    "expect",
];
/// No error repeats what follows the `=`, which may be the key itself.
const FORMS: &str = "write NAME:HEADER=@FILE or NAME:HEADER=secret:ID/KEY, with a word such as Bearer after the = if it needs one";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// It comes beside the policy, or is the one that the sandbox has already.
    Given,
    /// The client reads it, and gives it.
    File(String),
    Secret(SecretKey),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HeaderRule {
    /// Never a wildcard.
    pub domain: DomainRule,
    /// In lower case.
    pub header: String,
    pub source: Source,
    /// Such as `Bearer`. It goes before what the source holds.
    scheme: Option<String>,
}

stored_as_text!(HeaderRule);

fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
}

impl HeaderRule {
    /// What its value is kept under.
    pub fn key(&self) -> String {
        format!("{}:{}", self.domain, self.header)
    }

    /// The header's value, from what its source holds.
    pub fn value(&self, held: &str) -> String {
        // With nothing after it, the value stays empty, and so is refused.
        self.scheme
            .iter()
            .map(String::as_str)
            .filter(|_| !held.trim().is_empty())
            .chain([held.trim()])
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn as_given(&self) -> Self {
        Self { source: Source::Given, scheme: None, ..self.clone() }
    }
}

impl FromStr for HeaderRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (place, source) =
            text.split_once('=').map_or((text, None), |(place, source)| (place, Some(source.trim())));
        if place.matches(':').count() == 2
            && place.split(':').nth(1).is_some_and(|port| port.parse::<u16>().is_ok())
        {
            return Err("a header is injected on port 443 only; leave the port out".into());
        }
        let (name, header) =
            place.split_once(':').filter(|(_, header)| is_word(header.trim())).ok_or(FORMS)?;
        let (domain, header) = (name.parse::<DomainRule>()?, header.trim().to_ascii_lowercase());
        if domain.exact().is_none() {
            return Err(format!("{domain} may match a stranger's host; a header is for one exact name"));
        }
        if FRAMING.contains(&&*header) {
            return Err(format!(
                "the header {} is the client's own, and cannot be injected",
                quoted(&header)
            ));
        }
        let with_scheme =
            source.and_then(|source| source.split_once(' ')).filter(|(scheme, _)| is_word(scheme));
        let (scheme, source) =
            with_scheme.map_or((None, source), |(scheme, rest)| (Some(scheme.into()), Some(rest.trim())));
        let source = match source {
            None => Source::Given,
            Some(source) if source.starts_with(secret::PREFIX) => Source::Secret(source.parse()?),
            Some(source) => match source.strip_prefix('@').filter(|file| !file.is_empty()) {
                Some(file) => Source::File(file.into()),
                None => return Err(format!("a value that is written here is no secret; {FORMS}")),
            },
        };
        Ok(Self { domain, header, source, scheme })
    }
}

impl fmt::Display for HeaderRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, scheme) =
            (self.key(), self.scheme.as_ref().map(|scheme| format!("{scheme} ")).unwrap_or_default());
        match &self.source {
            Source::Given => write!(f, "{key}"),
            Source::File(file) => write!(f, "{key}={scheme}@{file}"),
            Source::Secret(secret) => write!(f, "{key}={scheme}{secret}"),
        }
    }
}

/// By [`HeaderRule::key`]. They are never stored, and cannot be logged.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderValues(pub BTreeMap<String, String>);

impl fmt::Debug for HeaderValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl HeaderValues {
    /// One for each of `rules`: its own, or else that in `earlier`.
    pub fn complete(mut self, rules: &[HeaderRule], earlier: &Self) -> Result<Self, String> {
        let mut values = BTreeMap::new();
        for key in rules.iter().map(HeaderRule::key) {
            let value = self.0.remove(&key).or_else(|| earlier.0.get(&key).cloned()).ok_or_else(|| {
                format!("the header {key} has no value, since only a running sandbox keeps one; write --inject-header {key}=@FILE, or the same in the policy file")
            })?;
            let value = value.trim().to_owned();
            if value.is_empty() || !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
                return Err(format!(
                    "the value of the header {key} must be one line of ASCII, and not empty"
                ));
            }
            values.insert(key, value);
        }
        if let Some(key) = self.0.keys().next() {
            return Err(format!("there is a value for {}, but no such header in the policy", quoted(key)));
        }
        if values.values().map(String::len).sum::<usize>() > MAX_VALUE_BYTES {
            return Err("the values of the injected headers are over the limit of 16 KiB in all".into());
        }
        Ok(Self(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_as_people_write_them_and_no_error_repeats_a_key() {
        let read = |text: &str| text.parse::<HeaderRule>().map(String::from);
        assert_eq!(read("API.test: X-Key = @my key.txt").unwrap(), "api.test:x-key=@my key.txt");
        assert_eq!(
            read("a.test:Authorization=Bearer secret:sec-1/k").unwrap(),
            "a.test:authorization=Bearer secret:sec-1/k"
        );
        for (text, cause) in [
            ("a.test:x-key=sk123", "no secret"),
            ("a.test:Authorization=Bearer sk123", "no secret"),
            ("a.test:Authorization: Bearer sk123", "write NAME:HEADER"),
            ("a.test:8443:x-key=@f", "443 only"),
            ("*.a.test:x-key=@f", "exact name"),
            ("a.test:Host=@f", "client's own"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(cause) && !error.contains("sk123"), "{error}");
        }
    }

    #[test]
    fn a_value_is_one_line_and_may_be_the_earlier_one() {
        let rules = ["a.test:x".parse().unwrap()];
        let of = |value: &str| HeaderValues([("a.test:x".into(), value.into())].into());
        assert_eq!(HeaderValues::default().complete(&rules, &of("old")), Ok(of("old")));
        assert_eq!(of("new\r\n").complete(&rules, &of("old")), Ok(of("new")));
        assert!(["", "a\r\nb: c", "é"].iter().all(|value| of(value).complete(&rules, &of("old")).is_err()));
        assert!(of("new").complete(&[], &of("old")).is_err());
        assert!(!format!("{:?}", of("new")).contains("new"));
    }
}
