//! What must hold for any path. The target in `fuzz/` calls this, and so does the property test below.

use percent_encoding::percent_decode_str;

use super::path::{Path, without_needless_escapes};

/// What servers are known to do to a path, in every combination.
fn readings(sent: &str) -> Vec<String> {
    let decode = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    let each_segment =
        |path: &str, change: fn(&str) -> &str| path.split('/').map(change).collect::<Vec<_>>().join("/");
    let resolve = |path: &str| {
        let mut kept = Vec::new();
        for segment in path.split('/').skip(1) {
            match segment.trim_end_matches(' ') {
                "." => {}
                ".." => drop(kept.pop()),
                _ => kept.push(segment),
            }
        }
        format!("/{}", kept.join("/"))
    };
    let habits: [&dyn Fn(&str) -> String; 7] = [
        &decode,
        &decode,
        &|path| path.split(['?', '#', '\0']).next().unwrap_or_default().into(),
        &|path| path.replace('\\', "/"),
        &|path| each_segment(path, |segment| segment.split(';').next().unwrap_or_default()),
        &|path| path.replace("//", "/"),
        &resolve,
    ];
    habits.iter().fold(vec![sent.to_owned()], |all, habit| {
        all.iter().flat_map(|path| [path.clone(), habit(path)]).collect()
    })
}

/// If a pattern allows a path, every server reads what it is sent as a path that the pattern allows.
#[allow(clippy::unwrap_used, reason = "a panic is how this fails")]
pub fn path(bytes: &[u8]) {
    let sent = String::from_utf8_lossy(bytes);
    let forwarded = without_needless_escapes(&sent);
    let Ok(path) = Path::read(&sent) else { return };
    let is_allowed = |pattern| path.matches(&Path::read(pattern).unwrap());
    for reading in readings(&forwarded) {
        assert!(!is_allowed("/a/") || reading.starts_with("/a/"), "{sent} as {reading}");
        assert!(!is_allowed("/*/b") || reading.ends_with("/b"), "{sent} as {reading}");
        assert!(!is_allowed("/a/b") || reading == "/a/b", "{sent} as {reading}");
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig::with_cases(2000))]

    #[test]
    fn no_server_reads_an_allowed_path_as_a_denied_one(
        sent in r"/(a/|%61/)?(a|b|/|/b|\.|\.\.|%2e|%2f|%25|%5c|\\|;|%3f|%20|%62|%|2e|é){0,6}",
    ) {
        path(sent.as_bytes());
    }
}
