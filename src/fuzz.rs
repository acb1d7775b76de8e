//! The entry points of the targets in `fuzz/`. Each takes any bytes, and panics if a promise breaks.
#![allow(clippy::unwrap_used, reason = "a panic is how these fail")]

use crate::api::authority::Mender;
use base::{document::Node, quantity};
#[cfg(fuzzing)]
pub use egressd::fuzz::{dns, http1, http2, log, tls_hello};
#[cfg(fuzzing)]
pub use model::policy::fuzz::path;
use model::{
    image::Reference,
    policy::{self, CidrRule, Destination, DomainRule, RequestRule},
};

/// What people type. A rule that is accepted reads back as itself, which stored policies rely on.
pub fn input(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(rule) = text.parse::<DomainRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    if let Ok(rule) = text.parse::<CidrRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    if let Ok(rule) = text.parse::<RequestRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    if let Ok(policy) = Node::parse("fuzz", &text).and_then(|root| policy::file::read(&root)) {
        assert_eq!(
            serde_json::from_str::<policy::Policy>(&serde_json::to_string(&policy).unwrap()).unwrap(),
            policy
        );
    }
    let errors = [
        text.parse::<Destination>().err(),
        Reference::parse(&text, |_| false).err(),
        quantity::parse_bytes(&text).err(),
        quantity::parse_cpu(&text).err(),
    ];
    assert!(!errors.iter().flatten().any(|error| error.contains(char::is_control)), "{errors:?}");
}

/// A client's side of HTTP/2 on the local socket. Only a `%` ever changes, to a `-`, and wherever the bytes are cut.
pub fn authority(bytes: &[u8]) {
    let Some((size, sent)) = bytes.split_first() else { return };
    let mended = |size: usize| {
        let (mut bytes, mut mender) = (sent.to_vec(), Mender::default());
        bytes.chunks_mut(size).for_each(|piece| mender.mend(piece));
        bytes
    };
    let whole = mended(usize::MAX);
    assert_eq!(mended(usize::from(*size) + 1), whole);
    assert!(
        sent.iter().zip(&whole).all(|(before, after)| before == after || (*before, *after) == (b'%', b'-'))
    );
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_damaged_connection_keeps_the_promises(size: u8, at: usize, byte: u8) {
        let mut bytes = include_bytes!("../fuzz/seeds/authority/grpcio").to_vec();
        let at = at % bytes.len();
        (bytes[0], bytes[at]) = (size, byte);
        authority(&bytes);
    }

    #[test]
    fn typed_text_keeps_the_promises(text in "[ *a-c0-9.:/,ü\\x1b-]{0,12}(,tcp,[0-9]{1,3})?") {
        input(text.as_bytes());
    }
}
