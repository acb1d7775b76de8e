//! A snapshot as an ordinary OCI image, with its whole tree in one layer.

use std::{
    fs::File,
    io::{BufWriter, Read, Seek, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use host::{jail::Jail, mount::Overlay};
use model::image::Defaults;
use oci_spec::image::{Arch, MediaType};
use serde_json::{Value, json};
use tar::{Builder, EntryType};
use tokio_util::sync::CancellationToken;

use crate::{
    allowance::Allowance,
    digesting::{Digesting, digest_of},
    tar_entry::TarEntry,
    tree::{self, Entry, Packer},
};

pub struct Export {
    /// It has no name, so it goes with this value.
    pub(crate) layer: File,
    pub(crate) layer_digest: String,
    pub(crate) layer_bytes: u64,
    pub(crate) configuration: Vec<u8>,
    pub(crate) manifest: Vec<u8>,
}

fn descriptor(media_type: &MediaType, document: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest_of(document), "size": document.len()})
}

fn configuration(defaults: &Defaults, created_ms: u64, diff_id: &str) -> Value {
    let created =
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(created_ms)).to_string();
    let mut run = json!({
        "Entrypoint": defaults.entrypoint,
        "Cmd": defaults.cmd,
        "Env": defaults.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
        "WorkingDir": defaults.cwd,
        "User": defaults.user,
        "Volumes": defaults.volumes.iter().map(|path| (path.clone(), json!({}))).collect::<serde_json::Map<_, _>>(),
    });
    defaults.stop_signal.inspect(|signal| run["StopSignal"] = signal.to_string().into());
    json!({
        "created": created,
        "os": "linux",
        "architecture": Arch::default(),
        "config": run,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{diff_id}")]},
        "history": [{"created": created, "created_by": "holdfast commit"}],
    })
}

impl Export {
    /// `lowers` are the snapshot's directories, from the top down.
    pub(crate) fn build(
        lowers: &[PathBuf],
        (defaults, created_ms): (&Defaults, u64),
        scratch: &Path,
        mut allowance: Allowance<'_>,
        cancelled: &CancellationToken,
    ) -> Result<Self> {
        let overlay = Overlay::new(lowers, None)?;
        let top = Jail::open(&overlay.root())?.top()?;
        let file = tempfile::tempfile_in(scratch).context("cannot make a work file")?;
        let compressed = GzEncoder::new(Digesting::new(BufWriter::new(file)), Compression::new(3));
        let mut packer = Packer::new(Digesting::new(compressed), true);
        let here = Path::new(".");
        packer.add(&Entry {
            dir: &top,
            name: here.as_os_str(),
            path: here,
            found: &top.file().metadata()?,
        })?;
        tree::walk(&top, "".as_ref(), &mut |entry| {
            ensure!(!cancelled.is_cancelled(), "the export was called off");
            ensure!(
                !entry.name.as_bytes().starts_with(b".wh."),
                "in an OCI image a name that begins with .wh. would mean a deletion; rename it, and commit again"
            );
            if entry.path == Path::new(guest::DIR) {
                return Ok(false);
            }
            allowance.charge(if entry.found.is_file() { entry.found.len() } else { 0 })?;
            packer.add(entry).map(|()| true)
        })?;
        let (compressed, diff_id, _) = packer.finish()?.finish();
        let (buffered, layer_digest, layer_bytes) = compressed.finish()?.finish();
        let (mut layer, layer_digest) = (buffered.into_inner()?, format!("sha256:{layer_digest}"));
        layer.rewind()?;

        let configuration = serde_json::to_vec(&configuration(defaults, created_ms, &diff_id))?;
        let manifest = serde_json::to_vec(&json!({
            "schemaVersion": 2,
            "mediaType": MediaType::ImageManifest,
            "config": descriptor(&MediaType::ImageConfig, &configuration),
            "layers": [{"mediaType": MediaType::ImageLayerGzip, "digest": layer_digest, "size": layer_bytes}],
        }))?;
        Ok(Self { layer, layer_digest, layer_bytes, configuration, manifest })
    }

    /// Of its manifest.
    pub fn digest(&self) -> String {
        digest_of(&self.manifest)
    }

    /// An OCI layout as a tar stream, with the file that `docker load` looks for too. Its tag is `latest`.
    pub fn write_archive(self, to: impl Write) -> Result<()> {
        let blob = |digest: &str| format!("blobs/{}", digest.replace(':', "/"));
        let (layer, configuration) = (blob(&self.layer_digest), blob(&digest_of(&self.configuration)));
        let mut tagged = descriptor(&MediaType::ImageManifest, &self.manifest);
        tagged["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        let text = |document: Value| document.to_string().into_bytes();
        let documents = [
            ("oci-layout".into(), text(json!({"imageLayoutVersion": "1.0.0"}))),
            ("index.json".into(), text(json!({"schemaVersion": 2, "manifests": [tagged]}))),
            (
                "manifest.json".into(),
                text(json!([{"Config": configuration, "Layers": [layer], "RepoTags": []}])),
            ),
            (blob(&self.digest()), self.manifest),
            (configuration, self.configuration),
        ];
        let mut tar = Builder::new(to);
        let mut append = |path: &str, size, content: &mut dyn Read| {
            let (path, kind) = (path.as_ref(), EntryType::Regular);
            TarEntry { path, kind, mode: 0o644, owner: (0, 0), mtime: 0, size, target: &[] }
                .append(&mut tar, content)
        };
        documents
            .iter()
            .try_for_each(|(path, content)| append(path, content.len() as u64, &mut &content[..]))?;
        append(&layer, self.layer_bytes, &mut &self.layer)?;
        Ok(tar.into_inner()?.flush()?)
    }
}
