//! From an index or a manifest to the layers to apply.

use std::{collections::BTreeMap, io::Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::text::{one_line, quoted};
use model::image::{
    Defaults,
    digest::{Checked, Digest},
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    configuration::{Configuration, Platform},
    source::{Source, Stream},
};

const MAX_LAYERS: usize = 256;
/// What registries accept as a manifest; configurations are smaller still.
pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_INDEX_DEPTH: usize = 4;
const TAG_ANNOTATIONS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    size: Option<u64>,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    schema_version: Option<u32>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub struct Plan {
    pub id: String,
    pub digest: String,
    pub defaults: Defaults,
    pub layers: Vec<Layer>,
}

pub enum Location {
    Blob(Digest),
    /// In a `docker save` archive, where only the uncompressed content has a digest.
    File(String),
}

pub struct Layer {
    pub location: Location,
    pub size: Option<u64>,
    /// Of the tar stream, after decompression.
    pub content: Digest,
}

pub fn read_document(stream: Stream<'_>, digest: Option<&Digest>) -> Result<Vec<u8>> {
    let (mut checked, mut bytes) = (Checked::new(stream.take(MAX_DOCUMENT_BYTES + 1), digest), Vec::new());
    checked.read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT_BYTES, "it is larger than the limit of 4 MiB");
    checked.compare().map(|()| bytes)
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| anyhow!("{what} is not valid: {}", one_line(&error.to_string())))
}

/// Whether `name`, as an archive records it, is what the user meant by `tag`.
fn is_tagged(name: &str, tag: &str) -> bool {
    name == tag || name.strip_suffix(tag).is_some_and(|rest| rest.ends_with([':', '/']))
}

/// The one entry that `tag` selects. With no tag, that is the only entry or the one tagged latest.
fn choose<'a, T>(
    entries: &'a [T],
    tag: Option<&str>,
    names: impl Fn(&'a T) -> Vec<&'a str>,
) -> Result<Vec<&'a T>> {
    let untagged = entries.iter().all(|entry| names(entry).is_empty());
    if tag.is_none() && (entries.len() == 1 || untagged) {
        return Ok(entries.iter().collect());
    }
    let wanted = tag.unwrap_or("latest");
    let chosen: Vec<&T> =
        entries.iter().filter(|entry| names(entry).iter().any(|name| is_tagged(name, wanted))).collect();
    let known = one_line(&entries.iter().flat_map(names).collect::<Vec<_>>().join(", "));
    ensure!(!chosen.is_empty(), "it has no tag {}; its tags are: {known}", quoted(wanted));
    Ok(chosen)
}

pub fn from_layout(source: &dyn Source, tag: Option<&str>) -> Result<Plan> {
    let index = source.file("index.json").context("it is not an OCI image layout")?;
    let index: Index = parse(&read_document(index, None).context("index.json")?, "index.json")?;
    let chosen = choose(&index.manifests, tag, |entry| {
        TAG_ANNOTATIONS
            .iter()
            .filter_map(|key| entry.annotations.as_ref()?.get(*key))
            .map(String::as_str)
            .collect()
    })?;
    from_manifest(source, for_this_machine(source, chosen)?)
}

fn for_this_machine(source: &dyn Source, entries: Vec<&Descriptor>) -> Result<Vec<u8>> {
    let unsaid = Platform::default();
    let ranked =
        entries.iter().filter_map(|entry| Some((entry.platform.as_ref().unwrap_or(&unsaid).rank()?, entry)));
    let Some((_, entry)) = ranked.min_by_key(|(rank, _)| *rank) else {
        let offered: Vec<String> =
            entries.iter().filter_map(|entry| entry.platform.as_ref()).map(Platform::name).collect();
        bail!("it has no image for {}; it offers: {}", Platform::here(), one_line(&offered.join(", ")));
    };
    let digest = Digest::parse(&entry.digest)?;
    source.manifest(&digest).and_then(|stream| read_document(stream, Some(&digest))).context("the manifest")
}

/// `bytes` is a manifest, or an index that leads to one.
pub fn from_manifest(source: &dyn Source, mut bytes: Vec<u8>) -> Result<Plan> {
    for _ in 0..MAX_INDEX_DEPTH {
        let Ok(index) = serde_json::from_slice::<Index>(&bytes) else { break };
        bytes = for_this_machine(source, index.manifests.iter().collect())?;
    }
    let manifest: Manifest = parse(&bytes, "the manifest")?;
    ensure!(
        manifest.schema_version != Some(1),
        "its manifest has schema 1, which Docker has dropped too; push it again with a current tool"
    );
    let config = manifest.config.context("the manifest names no configuration")?;
    let mut layers = Vec::new();
    for layer in manifest.layers.unwrap_or_default() {
        let kind = layer.media_type;
        let known = ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];
        let is_tar = [".tar", ".tar+gzip", ".tar.gzip", ".tar+zstd", ".tar.zstd"]
            .iter()
            .any(|end| kind.ends_with(end));
        ensure!(
            is_tar && known.iter().any(|start| kind.starts_with(start)),
            "a layer has the unknown media type {}",
            quoted(&kind)
        );
        layers.push((Location::Blob(Digest::parse(&layer.digest)?), layer.size));
    }
    let digest = Digest::parse(&config.digest)?;
    let config = source
        .blob(&digest)
        .and_then(|stream| read_document(stream, Some(&digest)))
        .context("the configuration")?;
    plan(&config, Digest::of(&bytes), layers)
}

/// `size_of` tells the size of one of its files.
pub fn from_docker_archive(
    source: &dyn Source,
    size_of: impl Fn(&str) -> Option<u64>,
    tag: Option<&str>,
) -> Result<Plan> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Vec<String>,
    }

    let list = source.file("manifest.json").context("it was not made by `docker save`")?;
    let list: Vec<Saved> = parse(&read_document(list, None).context("manifest.json")?, "manifest.json")?;
    let chosen = choose(&list, tag, |saved| saved.repo_tags.iter().flatten().map(String::as_str).collect())?;
    let [saved] = chosen[..] else { bail!("it holds {} images; add :NAME:TAG to choose one", chosen.len()) };
    // The configuration's file is named after its digest.
    let name = saved.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
    let digest = Digest::parse(&format!("sha256:{name}")).context("the configuration's name")?;
    let config = source
        .file(&saved.config)
        .and_then(|stream| read_document(stream, Some(&digest)))
        .context("the configuration")?;
    plan(
        &config,
        digest,
        saved.layers.iter().map(|path| (Location::File(path.clone()), size_of(path))).collect(),
    )
}

fn plan(config_bytes: &[u8], digest: Digest, layers: Vec<(Location, Option<u64>)>) -> Result<Plan> {
    ensure!(layers.len() <= MAX_LAYERS, "it has {} layers, and the limit is {MAX_LAYERS}", layers.len());
    let mut config: Configuration = parse(config_bytes, "the configuration")?;
    let (theirs, ours) = (config.platform.name(), Platform::here());
    ensure!(theirs == ours, "it is built for {}, and this machine is {ours}", quoted(&theirs));
    let contents = config.rootfs.diff_ids.take().unwrap_or_default();
    ensure!(
        contents.len() == layers.len(),
        "its manifest lists {} layers and its configuration {}",
        layers.len(),
        contents.len()
    );

    let layers = layers.into_iter().zip(contents);
    let layers = layers
        .map(|((location, size), content)| Ok(Layer { location, size, content: Digest::parse(&content)? }));
    Ok(Plan {
        id: Digest::of(config_bytes).hex,
        digest: digest.to_string(),
        defaults: config.into_defaults(),
        layers: layers.collect::<Result<_>>()?,
    })
}
