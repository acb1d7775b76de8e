//! `[templates.NAME]`: an image with its limits, and how many of it to keep booted.

use std::collections::BTreeMap;

use base::{
    document::{InputError, Node},
    quantity::parse_cpu,
};

use super::{MIN_MEMORY_LIMIT, MIN_STORAGE_LIMIT, Template, values as v};
use crate::{image::Reference, name::check_name, snapshot};

/// Of the image form `template:NAME`.
pub const TEMPLATE_PREFIX: &str = "template:";
pub(super) const KEYS: [&str; 7] =
    ["image", "memory", "ephemeral_storage", "cpu", "warm", "warm_deny_all", "warm_for_restore"];
/// Each pool has a task, and looks its image up every few minutes.
const MAX_TEMPLATES: usize = 64;

pub(super) fn read(table: &Node) -> Result<BTreeMap<String, Template>, InputError> {
    if table.entries()?.len() > MAX_TEMPLATES {
        return Err(table.error(format!("at most {MAX_TEMPLATES} can be set")));
    }
    let one = |(name, node): &(String, Node)| {
        check_name(name).map_err(|cause| node.error(cause))?;
        Ok((name.clone(), template(node)?))
    };
    table.entries()?.iter().map(one).collect()
}

fn template(table: &Node) -> Result<Template, InputError> {
    let mut template = Template::default();
    for (key, node) in table.entries()? {
        match key.as_str() {
            "image" => template.image = node.read(image)?,
            "memory" => template.memory = node.read(v::optional(v::size(MIN_MEMORY_LIMIT)))?,
            "ephemeral_storage" => {
                template.ephemeral_storage = node.read(v::optional(v::size(MIN_STORAGE_LIMIT)))?
            }
            "cpu" => template.cpu = node.read(v::optional(cpu))?,
            "warm" => template.warm = node.read(v::number(0..=256))?,
            "warm_deny_all" => template.warm_deny_all = node.read(v::number(0..=256))?,
            "warm_for_restore" => template.warm_for_restore = node.read(v::flag)?,
            _ => return Err(node.unknown_key(key, &KEYS)),
        }
    }
    if template.warm_for_restore && !template.image.starts_with(snapshot::PREFIX) {
        return Err(table.error("warm_for_restore needs a checkpoint as the image, such as snapshot:NAME"));
    }
    if template.warm_for_restore && template.warm + template.warm_deny_all == 0 {
        return Err(table.error("warm_for_restore needs a pool; set warm or warm_deny_all"));
    }
    if template.image.is_empty() { Err(table.error("it needs an image")) } else { Ok(template) }
}

fn cpu(text: &str) -> Result<u64, String> {
    parse_cpu(text).and_then(|milli| v::check_cpu_limit(milli).map(|_| milli))
}

/// A path that is missing for now must not keep the agent from its sandboxes.
fn image(text: &str) -> Result<String, String> {
    if text.starts_with(TEMPLATE_PREFIX) {
        return Err("a template cannot name another".into());
    }
    Reference::parse(text, |_| true).map(|_| text.into())
}
