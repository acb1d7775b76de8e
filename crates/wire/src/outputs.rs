//! A run's declared outputs and its snapshot on the wire.

use base::text::quoted;
use model::sandbox::{
    Record,
    outputs::{self, Declared, Format, RootSnapshot, Sealed},
};
use oci_spec::image::Arch;
use prost_types::Timestamp;

use crate::{
    pb::{
        common::{DeclaredOutput, DeclaredOutputFormat},
        environment::OciImageDescriptor,
        run::{RootfsSnapshotResult, RootfsSnapshotStatus},
        sandbox::{SealedOutput, SealedOutputStatus},
    },
    signed, timestamp,
};

pub fn encode(Declared { path, format, media_type }: &Declared) -> DeclaredOutput {
    DeclaredOutput { path: path.clone(), format: *format as i32, media_type: media_type.clone() }
}

pub fn decode(declared: Vec<DeclaredOutput>) -> Result<Vec<Declared>, String> {
    let one = |output: DeclaredOutput| {
        let format = match output.format() {
            DeclaredOutputFormat::File => Format::File,
            DeclaredOutputFormat::Tar => Format::Tar,
            DeclaredOutputFormat::Unspecified => {
                return Err(format!("the output {} needs the format FILE or TAR", quoted(&output.path)));
            }
        };
        Declared::new(&output.path, format, output.media_type)
    };
    outputs::sorted(declared.into_iter().map(one).collect::<Result<_, _>>()?)
}

/// Of a run that has ended. An output's id is its place in this list.
pub fn manifest(record: &Record, expires_at: Option<Timestamp>) -> Vec<SealedOutput> {
    let describe = |(number, declared): (usize, &Declared)| {
        let DeclaredOutput { path, format, media_type } = encode(declared);
        let sealed = record.ending().and_then(|ending| ending.outputs.get(number));
        let (status, reason) = match sealed {
            Some(Sealed::Available { .. }) => (SealedOutputStatus::Available, ""),
            Some(Sealed::Missing) => {
                (SealedOutputStatus::Missing, "there is nothing at that path in its root")
            }
            Some(Sealed::Rejected(cause)) => (SealedOutputStatus::Rejected, cause.as_str()),
            Some(Sealed::Failed(cause)) => (SealedOutputStatus::CaptureFailed, cause.as_str()),
            None => (SealedOutputStatus::NodeUnavailable, "its root was gone before it could be read"),
        };
        let (size_bytes, sha256) = match sealed {
            Some(Sealed::Available { bytes, sha256 }) => (signed(*bytes), sha256.clone()),
            _ => Default::default(),
        };
        let (output_id, status, reason, sealed_at) =
            (number.to_string(), status.into(), reason.into(), Some(timestamp(record.updated_ms)));
        SealedOutput {
            output_id,
            path,
            size_bytes,
            sha256,
            media_type,
            format,
            status,
            reason,
            sealed_at,
            expires_at,
        }
    };
    record.spec.request.outputs.iter().enumerate().map(describe).collect()
}

/// `None` unless the run asked for one.
pub fn snapshot(record: &Record) -> Option<RootfsSnapshotResult> {
    let plain = |status: RootfsSnapshotStatus, message: &str| RootfsSnapshotResult {
        status: status.into(),
        message: message.into(),
        ..Default::default()
    };
    record.spec.request.wants_snapshot.then(|| match record.ending().map(|ending| ending.snapshot.clone()) {
        None => plain(RootfsSnapshotStatus::Pending, ""),
        Some(None) => plain(RootfsSnapshotStatus::Failed, "the run ended with no root to take it from"),
        Some(Some(RootSnapshot::Failed(cause))) => plain(RootfsSnapshotStatus::Failed, &cause),
        Some(Some(RootSnapshot::Ready { environment_id, reference, digest })) => RootfsSnapshotResult {
            environment_id,
            image_ref: reference,
            image_descriptor: Some(OciImageDescriptor { digest, ..Default::default() }),
            platform_os: "linux".into(),
            platform_arch: Arch::default().to_string(),
            ..plain(RootfsSnapshotStatus::Ready, "")
        },
    })
}
