//! The extension `request-inspection`: an injected header reaches its own host and nothing else, and a
//! request that no rule allows does not arrive.
//!
//! The requests come from a plain namespace that is plugged in as a sandbox is. That a sandbox has no other
//! way out is the strict self-test's to show, which this one depends on.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use base::{Fault, blocking, lock, random, text::quoted};
use egressd::{Keys, TEST_ZONE};
use host::network::Netns;
use model::{
    capability::Finding,
    network::Attachment,
    policy::{Extended, HTTPS_PORT, Policy},
};
use rustls::{ClientConnection, RootCertStore, StreamOwned, pki_types::CertificateDer};

use super::{
    provider::{Context, REMOVE_THE_CAUSE},
    target::{IMPOSTOR, SECURE},
};

const PATIENCE: Duration = Duration::from_secs(5);

/// Whose certificate the client insists on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Plain,
    Decrypted,
    Untouched,
}

struct Check {
    what: &'static str,
    way: Way,
    /// The first label of the hello's name, and of the Host.
    names: [&'static str; 2],
    method: &'static str,
    status: &'static str,
}

const ALLOWED: Check = Check {
    what: "an allowed request",
    way: Way::Decrypted,
    names: ["own"; 2],
    method: "GET",
    status: "200",
};
/// Only the first may carry the key.
const CHECKS: [Check; 7] = [
    ALLOWED,
    Check { what: "a request that no rule allows", method: "POST", status: "403", ..ALLOWED },
    Check {
        what: "a request whose Host is not its hello's",
        names: ["own", "other"],
        status: "403",
        ..ALLOWED
    },
    Check { what: "a request in plain HTTP", way: Way::Plain, ..ALLOWED },
    Check { what: "a request for another decrypted name", names: ["other"; 2], ..ALLOWED },
    Check {
        what: "a request for a name that is not decrypted",
        way: Way::Untouched,
        names: ["plain"; 2],
        ..ALLOWED
    },
    Check {
        what: "a request for a server with a wrong certificate",
        names: [IMPOSTOR; 2],
        status: "502",
        ..ALLOWED
    },
];

fn name(label: &str) -> String {
    format!("{label}.{SECURE}.{TEST_ZONE}")
}

fn policy() -> Result<Policy, String> {
    let rules = Extended {
        domains: vec![name("plain").parse()?],
        requests: vec![
            format!("GET {}/*", name("own")).parse()?,
            format!("GET {}/*", name("other")).parse()?,
        ],
        headers: vec![
            format!("{}:x-key", name("own")).parse()?,
            format!("{}:x-key", name(IMPOSTOR)).parse()?,
        ],
        ..Extended::default()
    };
    Policy::with_rules(Vec::new(), rules)
}

impl Check {
    /// Returns the reply's status.
    fn send(&self, to: IpAddr, token: &str, authority: &CertificateDer<'static>) -> Result<String> {
        fn exchange(mut stream: impl Read + Write, request: &str) -> Result<String> {
            let mut line = [0; "HTTP/1.1 200".len()];
            stream.write_all(request.as_bytes()).and_then(|()| stream.read_exact(&mut line))?;
            Ok(String::from_utf8_lossy(&line["HTTP/1.1 ".len()..]).into())
        }
        let [hello, host] = self.names.map(name);
        let request = format!("{} /{token} HTTP/1.1\r\nHost: {host}\r\n\r\n", self.method);
        let port = if self.way == Way::Plain { 80 } else { HTTPS_PORT };
        let stream = TcpStream::connect_timeout(&(to, port).into(), PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        if self.way == Way::Plain {
            return exchange(stream, &request);
        }
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        let config = host::crypto::client(roots.into())?;
        exchange(StreamOwned::new(ClientConnection::new(config.into(), hello.try_into()?)?, stream), &request)
    }
}

pub async fn test(context: Context) -> Finding {
    // A connection that broke says nothing: egressd may just have been replaced.
    let broke = |error: &anyhow::Error| error.is::<std::io::Error>();
    let tested = blocking(move || {
        in_a_rig(&context).or_else(|error| if broke(&error) { in_a_rig(&context) } else { Err(error) })
    });
    match tested.await {
        Ok(()) => Finding::Proven("a header reached its own host over verified TLS and nothing else, and a denied request did not arrive".into()),
        Err(error) => Finding::Disproven(Fault::from_error(&error, REMOVE_THE_CAUSE)),
    }
}

fn in_a_rig(context: &Context) -> Result<()> {
    let machine = &context.machine;
    machine.egressd.check_current()?;
    machine.egressd.authorities()?;
    let port = machine.network.reserve(policy().map_err(|cause| anyhow!(cause))?, true, None)?;
    let path = machine.layout.scratch().join("request_inspection");
    let tested = machine.connect(&port, &path).and_then(|namespace| run(context, &port, &namespace));
    machine.disconnect(&port, &path).and(tested)
}

fn run(context: &Context, port: &Attachment, namespace: &Netns) -> Result<()> {
    let (machine, target, key) = (&context.machine, &context.target, format!("k{}", random::id()));
    let (mut keys, servers) = (Keys::new("self-test")?, Keys::new("test target")?);
    let zone = name("*").parse().map_err(|cause: String| anyhow!(cause))?;
    let of_the_servers: CertificateDer<'_> = servers.authority(&[&zone])?.into();
    let of_the_sandbox = keys.authority(&port.policy.extended().decrypted())?.into();
    keys.header_values.0 =
        port.policy.extended().headers.iter().map(|rule| (rule.key(), key.clone())).collect();
    keys.test_authority = Some(of_the_servers.to_vec());
    *lock(&target.authority) = Some(servers);
    machine.egressd.add(port, Some(&keys))?;
    let to = machine.network.wiring()?.target_address.into();
    for (number, check @ Check { what, .. }) in CHECKS.iter().enumerate() {
        let token = format!("t{}", random::id());
        let authority = if check.way == Way::Untouched { &of_the_servers } else { &of_the_sandbox };
        [&token, &key].into_iter().for_each(|awaited| target.expect(awaited));
        let status = namespace.enter(|| check.send(to, &token, authority));
        let [arrived, had_the_key] = [&token, &key].map(|awaited| !target.collect(awaited).is_empty());
        ensure!(!had_the_key || number == 0, "{what} took the injected header to the test target");
        ensure!(!arrived || check.status == "200", "{what} reached the test target");
        let status = status.with_context(|| format!("{what} failed"))?;
        ensure!(status == check.status, "{what} got the status {}, not {}", quoted(&status), check.status);
        ensure!(arrived == (status == "200") && had_the_key == (number == 0), "{what} did not arrive whole");
    }
    Ok(())
}
