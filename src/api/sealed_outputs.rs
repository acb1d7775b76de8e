//! Reading the declared outputs of a run that has ended.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use base::text::quoted;
use futures_util::{StreamExt, stream};
use guest::protocol::CHUNK_BYTES;
use model::sandbox::{Record, outputs::Sealed};
use tonic::Status;
use wire::{pb::sandbox as pb, signed};

use super::{Api, CALLS, Replies};

impl Api {
    fn sealed(&self, id: &str) -> Result<Arc<Record>, Status> {
        let record = self.sandbox(id)?.record();
        let is_over = record.ending().is_some();
        is_over
            .then_some(record)
            .ok_or_else(|| Status::not_found("its outputs are sealed when it ends, and it has not"))
    }

    pub(super) fn output_manifest(&self, id: &str) -> Result<pb::GetSealedOutputManifestResponse, Status> {
        let record = self.sealed(id)?;
        let expires_at = wire::run::output_expiry(&record, &self.node.config);
        Ok(pb::GetSealedOutputManifestResponse {
            outputs: wire::outputs::manifest(&record, expires_at),
            expires_at,
        })
    }

    pub(super) async fn download_output(
        &self,
        pb::DownloadSealedOutputRequest { allocation_id, output_id, offset }: pb::DownloadSealedOutputRequest,
    ) -> Result<Replies<pb::DownloadSealedOutputResponse>, Status> {
        let (record, number) = (self.sealed(&allocation_id)?, output_id.parse().unwrap_or(usize::MAX));
        let Some(&Sealed::Available { bytes, .. }) =
            record.ending().and_then(|ending| ending.outputs.get(number))
        else {
            return Err(Status::not_found(format!("it has no available output {}", quoted(&output_id))));
        };
        let start = u64::try_from(offset).ok().filter(|start| *start <= bytes);
        let start =
            start.ok_or_else(|| Status::out_of_range(format!("the offset must be from 0 to {bytes}")))?;
        let path = self.node.machine.output_file(&record.id, number);
        let file = Arc::new(CALLS.run(move || File::open(path)).await?);
        // An empty rest still gets the message that says so.
        let chunks = stream::iter((start..bytes.max(start + 1)).step_by(CHUNK_BYTES)).then(move |at| {
            let (file, end) = (file.clone(), bytes.min(at + CHUNK_BYTES as u64));
            CALLS.run(move || {
                let mut data = vec![0; usize::try_from(end - at).unwrap_or(CHUNK_BYTES)];
                file.read_exact_at(&mut data, at)?;
                Ok(pb::DownloadSealedOutputResponse { data, next_offset: signed(end), eof: end == bytes })
            })
        });
        Ok(chunks.boxed())
    }
}
