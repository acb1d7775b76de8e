//! Reading a `CapacityGroup` or a `ComputeCluster`.

use std::{net::Ipv4Addr, path::Path};

use ipnet::{IpNet, Ipv4Net};

use super::{Gpu, Profile, architecture};
use crate::input::{
    document::{InputError, Node},
    quantity::{parse_bytes, parse_cpu},
    text::{quoted, suggest},
};

/// Alien's, for a cluster that names none.
const DEFAULT_CONTAINER_CIDR: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub id: String,
    pub profile: Option<Profile>,
    pub needs_nested_virtualization: bool,
}

/// The groups that a machine may belong to.
#[derive(Debug, Clone, PartialEq)]
pub struct Fleet {
    /// At least one.
    pub(super) groups: Vec<Group>,
    /// A group's own file does not tell it.
    pub container_cidr: Option<IpNet>,
}

impl Fleet {
    /// With `chosen`, only the group of that id.
    pub fn load(file: &Path, chosen: Option<&str>) -> Result<Self, InputError> {
        Self::read(&Node::load(file)?, chosen)
    }

    pub(super) fn read(root: &Node, chosen: Option<&str>) -> Result<Self, InputError> {
        let [groups, cidr, id] = fields(root, ["capacityGroups", "containerCidr", "groupId"])?;
        let cidr = cidr.map(|node| node.read(prefix)).transpose()?;
        let (groups, container_cidr) = match (groups, id) {
            (Some(groups), _) => (groups.items(), cidr.or(Some(DEFAULT_CONTAINER_CIDR.into()))),
            (None, Some(_)) => (std::slice::from_ref(root), cidr),
            (None, None) => {
                return Err(root.error(
                    "expected a CapacityGroup, which has groupId, or a ComputeCluster, which has capacityGroups",
                ));
            }
        };
        let mut groups = groups.iter().map(group).collect::<Result<Vec<_>, _>>()?;
        groups.first().ok_or_else(|| root.error("the cluster has no capacity group"))?;
        if let Some(chosen) = chosen {
            let ids: Vec<&str> = groups.iter().map(|group| group.id.as_str()).collect();
            let unknown = format!("there is no group {}; {}", quoted(chosen), suggest(chosen, &ids));
            groups.retain(|group| group.id.eq_ignore_ascii_case(chosen));
            groups.first().ok_or_else(|| root.error(unknown))?;
        }
        Ok(Self { groups, container_cidr })
    }
}

/// The values under `names`, with null as absent. Alien adds keys from time to time, so others are
/// passed over; but one that is nearly ours is a slip, which would leave a demand unchecked.
fn fields<'a, const N: usize>(
    table: &'a Node,
    names: [&str; N],
) -> Result<[Option<&'a Node>; N], InputError> {
    let plain = |key: &str| key.trim().replace(['_', '-'], "").to_lowercase();
    let mut found = [None; N];
    for (key, node) in table.entries()? {
        let distances = names.map(|name| strsim::damerau_levenshtein(&plain(key), &plain(name)));
        if let Some((place, _)) = found.iter_mut().zip(distances).find(|(_, distance)| *distance == 0) {
            if place.replace(node).is_some() {
                return Err(node.error("this is given twice"));
            }
        } else if names.iter().zip(distances).any(|(name, distance)| distance <= (name.len() / 3).min(2)) {
            return Err(node.unknown_key(key, &names));
        }
    }
    Ok(found.map(|node| node.filter(|node| !node.is_null())))
}

fn needed<'a>(found: Option<&'a Node>, table: &Node, name: &str) -> Result<&'a Node, InputError> {
    found.ok_or_else(|| table.error(format!("{name} is missing")))
}

fn group(table: &Node) -> Result<Group, InputError> {
    let [id, hardware, nested] = fields(table, ["groupId", "profile", "nestedVirtualization"])?;
    let flag = |text: &str| text.to_lowercase().parse().map_err(|_| "it must be true or false");
    Ok(Group {
        id: needed(id, table, "groupId")?.read(name)?,
        profile: hardware.map(profile).transpose()?,
        needs_nested_virtualization: nested.map(|node| node.read(flag)).transpose()?.unwrap_or(false),
    })
}

fn profile(table: &Node) -> Result<Profile, InputError> {
    let [cpu, memory, storage, kind, cards] =
        fields(table, ["cpu", "memoryBytes", "ephemeralStorageBytes", "architecture", "gpu"])?;
    let known = |text: &str| architecture(text).ok_or("it must be x86_64 or arm64");
    Ok(Profile {
        cpu_milli: needed(cpu, table, "cpu")?.read(parse_cpu)?,
        memory_bytes: needed(memory, table, "memoryBytes")?.read(parse_bytes)?,
        ephemeral_storage_bytes: needed(storage, table, "ephemeralStorageBytes")?.read(parse_bytes)?,
        architecture: kind.map(|node| node.read(known)).transpose()?,
        gpu: cards.map(gpu).transpose()?.filter(|gpu| gpu.count > 0),
    })
}

fn gpu(table: &Node) -> Result<Gpu, InputError> {
    let [kind, count] = fields(table, ["type", "count"])?;
    let number = |text: &str| text.parse().map_err(|_| "it must be a whole number");
    Ok(Gpu {
        kind: needed(kind, table, "type")?.read(name)?,
        count: needed(count, table, "count")?.read(number)?,
    })
}

fn name(text: &str) -> Result<String, String> {
    let is_plain =
        (1..=63).contains(&text.len()) && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    is_plain
        .then(|| text.to_lowercase())
        .ok_or_else(|| format!("{} must be 1 to 63 letters, digits and hyphens", quoted(text)))
}

fn prefix(text: &str) -> Result<IpNet, String> {
    text.parse::<IpNet>()
        .map(|net| net.trunc())
        .map_err(|_| format!("{} must be a prefix, such as 10.244.0.0/16", quoted(text)))
}
