//! Putting a sandbox's policy in force, with the keys and the trust that its decrypted names need. All of this blocks.

use std::{
    io::Read,
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use base::text::{clip, printable};
use egressd::Keys;
use guest::protocol::Message;
use model::{
    network::Attachment,
    policy::{HeaderValues, Policy},
    sandbox::{Payload, Record},
};

use crate::{Machine, shim::Trust};

/// A workload can stall its helper, and must not thereby hold a change of its policy up for long.
pub const TRUST_TIME: Duration = Duration::from_secs(5);
/// A refusal with its cause.
const MAX_REPLY_BYTES: u64 = 4096;

impl Machine {
    /// Starts or restores the workload. Its timeout holds from before it runs.
    pub fn start(&self, record: &Record, Payload { workload, header_values }: Payload) -> Result<()> {
        let shim = self.shim(&record.id);
        record.deadline().map(|deadline| shim.set_timeout(Some(deadline))).transpose()?;
        let mut trust = None;
        if let Some(port) = record.port.as_ref().filter(|port| port.policy.decrypts()) {
            let mut keys = Keys::new(&record.id)?;
            keys.header_values = header_values;
            shim.hold(port.revision, &keys, port.revision)?;
            self.egressd.add(port, Some(&keys))?;
            trust = Some(self.trust(&keys, &[&port.policy])?);
        }
        if record.restored_from().is_none() {
            return shim.start(workload, trust);
        }
        shim.restore()?;
        let installed = trust.map_or(Ok(()), |trust| self.install(&record.id, trust));
        // Its workload runs by now, and may have ended.
        installed
            .unwrap_or_else(|error| tracing::warn!(sandbox = record.id, "{}: {error:#}", record.title()));
        Ok(())
    }

    /// Those that it was last given, with the values that its policy uses now.
    pub fn keys(&self, record: &Record) -> Result<Option<Keys>> {
        let Some(port) = &record.port else { return Ok(None) };
        let mut keys = self.shim(&record.id).recall(port.revision)?;
        let is_used = |key: &String| port.policy.extended().headers.iter().any(|rule| rule.key() == *key);
        keys.iter_mut().for_each(|keys| keys.header_values.0.retain(|key, _| is_used(key)));
        Ok(keys)
    }

    pub fn header_values(&self, record: &Record) -> Result<HeaderValues> {
        let has_some = !record.spec.request.policy.extended().headers.is_empty();
        let keys = has_some.then(|| self.keys(record)).transpose()?.flatten();
        Ok(keys.map(|keys| keys.header_values).unwrap_or_default())
    }

    /// With an authority for the decrypted names of all `policies`.
    pub fn trust(&self, keys: &Keys, policies: &[&Policy]) -> Result<Trust> {
        let mut names: Vec<_> = policies.iter().flat_map(|policy| policy.extended().decrypted()).collect();
        names.sort_by_key(|name| name.base());
        names.dedup_by_key(|name| name.base());
        let others = host::pem::encode(&self.egressd.authorities()?);
        Ok(Trust { authority: keys.authority(&names)?.pem(), others })
    }

    /// In a sandbox that runs. It returns once the helper has closed its sockets, so that a checkpoint can follow.
    pub fn install(&self, id: &str, Trust { authority, others }: Trust) -> Result<()> {
        let ask = || {
            let ((mut main, their_main), (_side, their_side)) = (UnixStream::pair()?, UnixStream::pair()?);
            self.shim(id).open_session([their_main.as_fd(), their_side.as_fd()], false)?;
            drop((their_main, their_side));
            let mut reply = Vec::new();
            // A time limit on each read would let a helper that trickles go on for ever.
            let ((_over, watched), cut) = (mpsc::channel::<()>(), main.try_clone()?);
            thread::Builder::new()
                .spawn(move || watched.recv_timeout(TRUST_TIME).map_err(|_| cut.shutdown(Shutdown::Both)))?;
            Message::Trust { authority, others }.write(&mut main).ok();
            main.take(MAX_REPLY_BYTES).read_to_end(&mut reply).ok();
            match Message::read(&mut &reply[..]) {
                Ok(Message::Done) => Ok(()),
                Ok(Message::Refused { cause, .. }) => bail!(printable(&clip(&cause, 256))),
                _ => bail!("its helper gave no answer"),
            }
        };
        ask().context("its trust store was not brought up to date")
    }

    /// Once this has returned, nothing leaves that the port's policy denies.
    pub fn enforce(&self, port: &Attachment, keys: Option<&Keys>) -> Result<()> {
        self.network.change_policy(port)?;
        self.egressd.add(port, keys)
    }
}
