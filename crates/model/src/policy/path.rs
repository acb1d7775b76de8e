//! A request's path, read so that no server can take it for another.

use percent_encoding::percent_decode_str;

/// Stands for `%2F`, which some servers take for a slash and others for part of a name. No path may have it itself.
const ENCODED_SLASH: char = '\0';

/// With its escapes undone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path(String);

fn has_escape(text: &str) -> bool {
    percent_decode_str(text).count() < text.len()
}

impl Path {
    /// `sent` has no query. An error says how a server could read it otherwise.
    pub fn read(sent: &str) -> Result<Self, &'static str> {
        if !sent.starts_with('/') {
            return Err("its target is not a path");
        }
        let decode = |piece| percent_decode_str(piece).decode_utf8().map_err(|_| "its path is not UTF-8");
        let (segments, plain) = (sent.split('/').map(decode).collect::<Result<Vec<_>, _>>()?, decode(sent)?);
        // Some servers drop the spaces and dots at the end of a name.
        let is_dots = |segment: &str| !segment.is_empty() && segment.trim_matches(['.', ' ']).is_empty();
        let escapes = (sent.len() - plain.len()) / 2;
        if escapes != sent.matches('%').count() {
            Err("its path has a % that begins no escape")
        } else if has_escape(&plain) {
            Err("its path is encoded twice")
        } else if plain.contains(|c: char| c.is_control() || "\\;?#".contains(c)) {
            Err("its path has a backslash, a semicolon, a control character, or an encoded ? or #")
        } else if plain.contains("//") || plain.split('/').any(is_dots) {
            Err("its path has a segment that is empty or only dots")
        } else {
            let marked = segments.iter().map(|segment| segment.replace('/', &ENCODED_SLASH.to_string()));
            Ok(Self(marked.collect::<Vec<_>>().join("/")))
        }
    }

    /// In a pattern, `*` stands for any characters, and so does nothing after a final slash. A slash that
    /// the pattern spells out must be a real one, so it matches however a server reads `%2F`.
    pub fn matches(&self, pattern: &Self) -> bool {
        let mut pieces = pattern.0.split('*');
        let Some(mut rest) = pieces.next().and_then(|first| self.0.strip_prefix(first)) else { return false };
        let last = if pattern.0.ends_with('/') { Some("") } else { pieces.next_back() };
        for piece in pieces {
            let Some((_, after)) = rest.split_once(piece) else { return false };
            rest = after;
        }
        last.map_or(rest.is_empty(), |last| rest.ends_with(last))
    }

    /// As a pattern.
    pub fn matches_all(&self) -> bool {
        self.0[1..].bytes().all(|byte| byte == b'*')
    }
}

/// `sent` without the escapes that no character needs, so that a server which undoes none gets what was judged.
pub fn without_needless_escapes(sent: &str) -> String {
    let mut pieces = sent.split('%');
    let mut tidy = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let escaped = format!("%{piece}");
        match percent_decode_str(&escaped).next() {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                tidy.push(byte.into());
                tidy += &piece[2..];
            }
            _ => tidy += &escaped,
        }
    }
    tidy
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn verdict(pattern: &str, sent: &str) -> Option<bool> {
        Path::read(sent).ok().map(|path| path.matches(&Path::read(pattern).unwrap()))
    }

    #[test]
    fn patterns() {
        for (pattern, allowed, denied) in [
            ("/a", "/a", "/ab"),
            ("/a/", "/a/b/c", "/a"),
            ("/a/*", "/a/", "/ab/"),
            ("/*/pull", "/a/b/pull", "/a/pull/x"),
            ("/a*a", "/aa", "/a"),
            ("/*/b/", "/a/b/c", "/a/bc"),
            ("/npm/*", "/npm/@scope%2fname", "/npm%2f@scope/name"),
            ("/a%2Fb", "/a%2fb", "/a/b"),
            ("/b%C3%BC", "/bü", "/bu"),
        ] {
            assert_eq!(
                [allowed, denied].map(|sent| verdict(pattern, sent)),
                [Some(true), Some(false)],
                "{pattern}"
            );
        }
    }

    #[test]
    fn what_can_be_read_in_two_ways_is_refused() {
        for sent in [
            "/a/../b",
            "/a/%2e%2E/b",
            "/a/..%2fb",
            "/a/./b",
            "/a/..;/b",
            "/a/.. /b",
            "/a//b",
            "/a/%5c..",
            "/a/%252e",
            "/a/%c0%ae",
            "/a/%00",
            "/a/%3F/b",
            "/a/%u002e",
            "/a/%",
            "*",
        ] {
            assert_eq!(verdict("/a/", sent), None, "{sent}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        #[test]
        fn an_encoded_path_gets_the_verdict_of_its_plain_form(plain in "(/[ab.~]{1,2}){1,3}", chosen: u16) {
            let encode = |(at, c): (usize, char)| {
                if c != '/' && chosen >> at & 1 == 1 { format!("%{:02x}", u32::from(c)) } else { c.into() }
            };
            let sent: String = plain.char_indices().map(encode).collect();
            assert_eq!(without_needless_escapes(&sent), plain);
            for pattern in ["/a/", "/*/b", "/a/b"] {
                assert_eq!(verdict(pattern, &sent), verdict(pattern, &plain));
            }
        }
    }
}
