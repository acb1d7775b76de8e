//! Listing what is the agent's on the host, and what its records claim.
//!
//! A thing is ours by its place and its name together: in the agent's own directory, cgroup or
//! namespace, and named as the agent names things. Whatever else is there is never listed.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use base::{files, random::is_id};
use host::{
    layout::{self, Layout},
    mount, process,
};
use model::{
    network::Attachment,
    sandbox::{
        Record,
        mounts::{MAX_TARGETS, views},
    },
};

use super::compare::{Expected, Survey, Thing};
use crate::{Machine, machine::group_of, root::Root, shim::Shim};

fn is_named_by_id(path: &Path) -> bool {
    path.file_name().and_then(|name| name.to_str()).is_some_and(is_id)
}

/// The sandbox's directory that `path` is directly in.
fn sandbox_dir<'a>(layout: &Layout, path: &'a Path) -> Option<&'a Path> {
    path.parent().filter(|dir| is_named_by_id(dir) && dir.parent() == Some(&layout.sandboxes()))
}

/// The state directory of a sandbox's runsc that `path` is in. What is mounted there is runsc's doing.
fn runsc_dir<'a>(layout: &Layout, path: &'a Path) -> Option<&'a Path> {
    path.ancestors()
        .find(|dir| sandbox_dir(layout, dir).is_some_and(|own| Shim(own.into()).runsc_dir() == *dir))
}

fn mounts(dir: &Path, has_link: bool, further: usize) -> impl Iterator<Item = std::path::PathBuf> {
    let Root { merged, writable, .. } = Root::within(dir);
    [merged, writable]
        .into_iter()
        .chain(has_link.then(|| Shim(dir.into()).netns()))
        .chain(views(dir, further))
}

impl Survey {
    /// `records` is called after the kernel has been read. A record is written before its things
    /// are made, so a new sandbox cannot look like a stray.
    pub fn take(machine: &Machine, records: impl Fn() -> Vec<Arc<Record>>) -> Result<Self> {
        let mut survey = Self::default();
        survey.find(machine)?;
        let network = machine.network.inventory()?;
        let records = records();
        records.iter().for_each(|record| survey.expect_for(machine, record));
        let Some(network) = network else { return Ok(survey) };

        survey
            .found
            .extend(network.links.into_iter().map(|(name, is_plugged)| (Thing::Link(name), is_plugged)));
        let plain = network
            .addresses
            .into_iter()
            .map(Thing::Address)
            .chain(network.chains.into_iter().map(Thing::Chain));
        survey.found.extend(plain.map(|thing| (thing, true)));
        for (kind, name, state) in network.shared {
            survey.found.extend(state.map(|is_sound| (Thing::Shared(kind, name.clone()), is_sound)));
            survey.expected.insert(Thing::Shared(kind, name), Expected { sandbox: None, is_required: true });
        }
        let is_running = |id: &String| records.iter().any(|record| record.id == *id && record.is_running());
        for port in machine.network.ports() {
            let expected = Expected {
                is_required: port.sandbox.as_ref().is_some_and(is_running),
                sandbox: port.sandbox.clone(),
            };
            survey.expected.extend(things_of(&port).map(|thing| (thing, expected.clone())));
        }
        Ok(survey)
    }

    fn find(&mut self, machine: &Machine) -> Result<()> {
        let layout = &machine.layout;
        let dirs = process::command_lines()?.filter_map(|arguments| Shim::of_process(&arguments));
        let dirs = dirs.filter(|shim| sandbox_dir(layout, &shim.netns()).is_some());
        let mut things: Vec<Thing> =
            dirs.filter_map(|shim| Some(Thing::Processes(shim.0.file_name()?.to_str()?.into()))).collect();

        let parents = machine.cgroups.iter().flat_map(|tree| [tree.sandboxes(), tree.self_tests()]);
        let groups = parents.flat_map(|parent| parent.children());
        things.extend(groups.filter(|group| is_named_by_id(&group.path())).map(Thing::Cgroup));

        let is_ours = |point: &std::path::PathBuf| {
            sandbox_dir(layout, point)
                .is_some_and(|dir| mounts(dir, true, MAX_TARGETS).any(|own| own == *point))
                || runsc_dir(layout, point).is_some()
                || machine.images.cache.is_stale_mount(point)
        };
        // One that something covers can be neither checked nor removed.
        let points = mount::points_below(&layout.root)?.into_iter().filter(is_ours);
        self.found.extend(points.map(|point| (Thing::Mount(point.clone()), mount::is_mounted(&point))));

        let files = mount::loop_devices().into_iter().map(|(_, file)| file);
        let disks =
            files.filter(|file| sandbox_dir(layout, file).is_some_and(|dir| Root::within(dir).disk == *file));
        things.extend(disks.map(Thing::LoopDevice));

        things.extend(
            files::children(&layout.sandboxes())
                .into_iter()
                .filter(|dir| is_named_by_id(dir))
                .map(Thing::Directory),
        );
        things.extend(
            files::children(&layout.root)
                .into_iter()
                .filter(|dir| layout::is_abandoned_probe(dir))
                .map(Thing::Probe),
        );
        self.found.extend(things.into_iter().map(|thing| (thing, true)));
        Ok(())
    }

    fn expect_for(&mut self, machine: &Machine, record: &Record) {
        let dir = machine.layout.sandbox(&record.id);
        let mut things = vec![Thing::Directory(dir.clone())];
        // While a call reads them.
        things.extend(record.has_files().then(|| Thing::LoopDevice(Root::within(&dir).disk)));
        if !record.released {
            things.push(Thing::Processes(record.id.clone()));
            things.extend(mounts(&dir, record.port.is_some(), record.mounts.len()).map(Thing::Mount));
            things.extend(record.spec.storage_limit.map(|_| Thing::LoopDevice(Root::within(&dir).disk)));
            things.extend(group_of(record).map(Thing::Cgroup));
            let of_runsc = self.found.keys().filter(|thing| {
                matches!(thing, Thing::Mount(point) if point.starts_with(machine.shim(&record.id).runsc_dir()))
            });
            things.extend(of_runsc.cloned());
            // A record comes here with its ending only after the first try at the clean-up.
            self.found.extend(record.ending().map(|_| (Thing::Remains(record.id.clone()), true)));
            // It may be from before a change of the setting `cgroup`.
            self.found.extend(
                group_of(record).filter(|group| group.exists()).map(|group| (Thing::Cgroup(group), true)),
            );
        }
        let expected = Expected { sandbox: Some(record.id.clone()), is_required: record.is_running() };
        self.expected.extend(things.into_iter().map(|thing| (thing, expected.clone())));
    }
}

fn things_of(port: &Attachment) -> impl Iterator<Item = Thing> {
    [Thing::Link(port.name()), Thing::Chain(port.name())]
        .into_iter()
        .chain(port.addresses().map(Thing::Address))
}
