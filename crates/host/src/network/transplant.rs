//! Loading the host's table with an `nft` that cannot read the host's ruleset.
//!
//! nft reads every set in its namespace before any change, and versions up to 1.1.1 crash on a set
//! that a later one has declared by `type`, as kube-proxy's and Calico's may have. So nft loads the
//! table in an empty namespace, and the kernel's account of it is sent to the host's as one batch.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use base::Fault;
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, Nla, NlasIterator, Parseable,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily::Inet, nftables::NfTablesMessage,
};
use nix::sched::{CloneFlags, unshare};
use rustix::net::{RecvFlags, SendFlags};

use super::{
    batch::Batch,
    netfilter::{self, DATAGRAM_BYTES},
};
use crate::process::on_own_thread;

/// Each kind of object has a message that makes one, and the next number asks for them.
const NEW_TABLE: u8 = 0;
const DELETE_TABLE: u8 = 2;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;
const NEW_SET: u8 = 9;
const NEW_ELEMENTS: u8 = 12;
/// In every kind, the first attribute names the table. In a set and its elements, the second names the set.
const TABLE: u16 = 1;
const SET_NAME: u16 = 2;
const SET_ID: u16 = 10;
const EXPRESSIONS: u16 = 4;
/// The attributes that describe an object. The others are the kernel's own, such as handles and counts.
const OF_A_CHAIN: [u16; 6] = [TABLE, 3, 4, 5, 7, 12];
const OF_A_RULE: [u16; 4] = [TABLE, 2, EXPRESSIONS, 7];
const OF_A_SET: [u16; 9] = [TABLE, SET_NAME, 3, 4, 5, 6, 7, 9, 13];
const OF_ELEMENTS: [u16; 3] = [TABLE, SET_NAME, 3];

/// A message's number, and its attributes.
type Command = (u8, Vec<DefaultNla>);

fn message((message_type, attributes): Command) -> NfTablesMessage {
    NfTablesMessage::Other { message_type, attributes }
}

/// Replaces the table with what `load` makes of it in an empty namespace. That may be nothing.
pub fn replace_table(name: &str, load: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let table = || vec![DefaultNla::new(TABLE, format!("{name}\0").into())];
    let content = on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        load().and_then(|()| read_ruleset(&netfilter::open()?))
    })?;
    let mut batch = Batch::new();
    batch.add(Inet, message((NEW_TABLE, table())));
    batch.delete(Inet, message((DELETE_TABLE, table())));
    content.into_iter().for_each(|command| batch.add(Inet, message(command)));
    batch.commit(&netfilter::open()?).map_err(|error| {
        let seen =
            format!("nft crashes on another program's sets, and a copy of its work is refused: {error:#}");
        Fault::new(seen, "install nftables 1.1.2 or later").into()
    })
}

fn read_ruleset(socket: &OwnedFd) -> Result<Vec<Command>> {
    let mut commands = dump(socket, NEW_TABLE, &[], &[TABLE])?;
    commands.extend(dump(socket, NEW_CHAIN, &[], &OF_A_CHAIN)?);
    for (id, (_, mut set)) in (1_u32..).zip(dump(socket, NEW_SET, &[], &OF_A_SET)?) {
        let names: Vec<_> =
            set.iter().filter(|one| [TABLE, SET_NAME].contains(&one.kind())).cloned().collect();
        set.push(DefaultNla::new(SET_ID, id.to_be_bytes().into()));
        commands.push((NEW_SET, set));
        commands.extend(dump(socket, NEW_ELEMENTS, &names, &OF_ELEMENTS)?);
    }
    for (_, rule) in dump(socket, NEW_RULE, &[], &OF_A_RULE)? {
        let mend = |one: DefaultNla| {
            if one.kind() == EXPRESSIONS { edit(&one, without_empty_flags) } else { Ok(one) }
        };
        commands.push((NEW_RULE, rule.into_iter().map(mend).collect::<Result<_>>()?));
    }
    Ok(commands)
}

/// The kernel lists flags for the expression that sets a TCP option, and refuses them when it is made.
fn without_empty_flags(expressions: Vec<DefaultNla>) -> Result<Vec<DefaultNla>> {
    let (name, empty_flags) = (DefaultNla::new(1, b"exthdr\0".into()), DefaultNla::new(5, vec![0; 4]));
    let mend = |parts: Vec<DefaultNla>| match &parts[..] {
        [kind, data] if *kind == name => {
            let data = edit(data, |all| Ok(all.into_iter().filter(|one| *one != empty_flags).collect()))?;
            Ok(vec![name.clone(), data])
        }
        _ => Ok(parts),
    };
    expressions.iter().map(|expression| edit(expression, mend)).collect()
}

fn parse(bytes: &[u8]) -> Result<Vec<DefaultNla>> {
    NlasIterator::new(bytes).map(|one| Ok(DefaultNla::parse(&one?)?)).collect()
}

/// Changes the attributes that are nested in `outer`.
fn edit(
    outer: &DefaultNla,
    change: impl FnOnce(Vec<DefaultNla>) -> Result<Vec<DefaultNla>>,
) -> Result<DefaultNla> {
    let mut bytes = vec![0; outer.value_len()];
    outer.emit_value(&mut bytes);
    let changed = change(parse(&bytes)?)?;
    let mut bytes = vec![0; changed.as_slice().buffer_len()];
    changed.as_slice().emit(&mut bytes);
    Ok(DefaultNla::new(outer.kind(), bytes))
}

/// Every object of one kind, as the command that would make it.
fn dump(socket: &OwnedFd, kind: u8, filter: &[DefaultNla], kept: &[u16]) -> Result<Vec<Command>> {
    let ask = NetfilterMessage::new(NetfilterHeader::new(Inet, 0, 0), message((kind + 1, filter.into())));
    rustix::net::send(socket, &netfilter::encode(ask, NLM_F_DUMP), SendFlags::empty())?;
    let read = |payload: &Vec<u8>| {
        let mut attributes = parse(payload.get(4..).unwrap_or_default())?;
        attributes.retain(|one| kept.contains(&one.kind()));
        Ok((kind, attributes))
    };
    receive(socket)?.iter().map(read).collect()
}

/// The payloads up to the end of a dump.
fn receive(socket: &OwnedFd) -> Result<Vec<Vec<u8>>> {
    let (mut payloads, mut datagram) = (Vec::new(), vec![0; DATAGRAM_BYTES]);
    loop {
        let (length, _) = rustix::net::recv(socket, &mut datagram[..], RecvFlags::empty())?;
        let mut rest = &datagram[..length];
        while !rest.is_empty() {
            let reply = NetlinkBuffer::new_checked(rest)?;
            if [NLMSG_DONE, NLMSG_ERROR].contains(&reply.message_type()) {
                netfilter::outcome(reply.payload())?;
                return Ok(payloads);
            }
            payloads.push(reply.payload().to_vec());
            rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
