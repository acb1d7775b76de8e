//! `NodeSandbox`: each call, in terms of output, commands, file calls and archives.

use guest::protocol::{Call, Message};
use node::session::ANSWER_TIME;
use tonic::{Request, Response, Status, Streaming};
use wire::{
    DETACHED, copy,
    pb::{sandbox as pb, sandbox::node_sandbox_server::NodeSandbox},
};

use super::{
    Api, Replies, Reply,
    errors::OrStatus,
    files::{check_path, finish},
};

/// What the helper provides, and the capabilities of each provider.
const PROVIDERS: [(&str, &[&str]); 2] = [("process", &["process", "pty"]), ("file", &["file", "archive"])];

/// For the calls whose reply is empty.
fn done<T, R: Default>(result: Result<T, Status>) -> Reply<R> {
    result.map(|_| Response::new(R::default()))
}

#[tonic::async_trait]
impl NodeSandbox for Api {
    type ProcessStream = Replies<pb::ProcessResponse>;
    type ReadOutputStream = Replies<pb::ReadOutputResponse>;
    type DownloadArchiveStream = Replies<pb::DownloadArchiveResponse>;
    type DownloadSealedOutputStream = Replies<pb::DownloadSealedOutputResponse>;

    async fn get_sealed_output_manifest(
        &self,
        request: Request<pb::GetSealedOutputManifestRequest>,
    ) -> Reply<pb::GetSealedOutputManifestResponse> {
        self.output_manifest(&request.get_ref().allocation_id).map(Response::new)
    }

    async fn download_sealed_output(
        &self,
        request: Request<pb::DownloadSealedOutputRequest>,
    ) -> Reply<Self::DownloadSealedOutputStream> {
        self.download_output(request.into_inner()).await.map(Response::new)
    }

    async fn exec(&self, request: Request<pb::ExecRequest>) -> Reply<pb::ExecResponse> {
        let is_detached = request.metadata().contains_key(DETACHED);
        self.run_to_the_end(request.into_inner(), is_detached).await.map(Response::new)
    }

    async fn process(&self, request: Request<Streaming<pb::ProcessRequest>>) -> Reply<Self::ProcessStream> {
        let is_detached = request.metadata().contains_key(DETACHED);
        self.run_process(request.into_inner(), is_detached).await.map(Response::new)
    }

    async fn read_output(&self, request: Request<pb::ReadOutputRequest>) -> Reply<Self::ReadOutputStream> {
        self.output(request).await
    }

    /// The helper is available if it has just answered a call.
    async fn capability_status(
        &self,
        request: Request<pb::CapabilityStatusRequest>,
    ) -> Reply<pb::CapabilityStatusResponse> {
        let id = &request.get_ref().allocation_id;
        let sandbox = self.sandbox(id)?;
        // Not by `call`, which would be answered from the kept files of one that has ended.
        let ask = async {
            let mut session = sandbox.open_session(false).await.or_status()?;
            session.tell(&Message::Call { path: "/".into(), call: Call::Stat }).await.or_status()?;
            finish(session).await
        };
        let trouble = match tokio::time::timeout(ANSWER_TIME / 6, ask).await {
            Ok(answered) => answered.err().map(|status| status.message().to_owned()),
            Err(_) => Some("the sandbox's helper does not answer".into()),
        };
        let provider =
            |name: &str, capabilities: &[&str], trouble: Option<String>| pb::CapabilityProviderStatus {
                name: name.into(),
                state: if trouble.is_none() { "available" } else { "unavailable" }.into(),
                available: trouble.is_none(),
                capabilities: capabilities.iter().map(|name| name.to_string()).collect(),
                backend: "holdfast".into(),
                reason: trouble.unwrap_or_default(),
                dependencies: Vec::new(),
            };
        let mut providers =
            Vec::from(PROVIDERS.map(|(name, capabilities)| provider(name, capabilities, trouble.clone())));
        providers.push(provider(
            "computer_use",
            &["computer_use"],
            Some("holdfast has no computer use".into()),
        ));
        let available: Vec<_> = providers.iter().filter(|provider| provider.available).collect();
        let [total, working] = [providers.len(), available.len()].map(|count| count.try_into().unwrap_or(0));
        Ok(Response::new(pb::CapabilityStatusResponse {
            ready: trouble.is_none(),
            capabilities: available.iter().flat_map(|provider| provider.capabilities.clone()).collect(),
            provider_summary: Some(pb::CapabilityProviderSummary {
                total,
                available: working,
                degraded: 0,
                unavailable: total - working,
            }),
            providers,
        }))
    }

    async fn stat_file(&self, request: Request<pb::StatFileRequest>) -> Reply<pb::StatFileResponse> {
        let pb::StatFileRequest { allocation_id, path } = request.into_inner();
        Ok(Response::new(pb::StatFileResponse {
            info: self.call(&allocation_id, path, Call::Stat).await?.entries.pop(),
        }))
    }

    async fn list_dir(&self, request: Request<pb::ListDirRequest>) -> Reply<pb::ListDirResponse> {
        let pb::ListDirRequest { allocation_id, path } = request.into_inner();
        Ok(Response::new(pb::ListDirResponse {
            entries: self.call(&allocation_id, path, Call::List).await?.entries,
        }))
    }

    async fn read_file(&self, request: Request<pb::ReadFileRequest>) -> Reply<pb::ReadFileResponse> {
        let pb::ReadFileRequest { allocation_id, path } = request.into_inner();
        Ok(Response::new(pb::ReadFileResponse {
            data: self.call(&allocation_id, path, Call::Read).await?.data,
        }))
    }

    async fn write_file(&self, request: Request<pb::WriteFileRequest>) -> Reply<pb::WriteFileResponse> {
        let pb::WriteFileRequest { allocation_id, path, data, create_parents } = request.into_inner();
        done(self.write(&allocation_id, path, create_parents, &data).await)
    }

    async fn mkdir(&self, request: Request<pb::MkdirRequest>) -> Reply<pb::MkdirResponse> {
        let pb::MkdirRequest { allocation_id, path, parents } = request.into_inner();
        done(self.call(&allocation_id, path, Call::Mkdir { parents }).await)
    }

    async fn remove(&self, request: Request<pb::RemoveRequest>) -> Reply<pb::RemoveResponse> {
        let pb::RemoveRequest { allocation_id, path, recursive, force } = request.into_inner();
        done(self.call(&allocation_id, path, Call::Remove { recursive, force }).await)
    }

    async fn exists(&self, request: Request<pb::ExistsRequest>) -> Reply<pb::ExistsResponse> {
        let pb::ExistsRequest { allocation_id, path } = request.into_inner();
        let mut session = self.begin_call(&allocation_id, path, Call::Stat).await?;
        let exists = match session.replies.next_within(ANSWER_TIME).await {
            Err(refusal) if refusal.means_absent() => false,
            found => found.map(|_| true).or_status()?,
        };
        Ok(Response::new(pb::ExistsResponse { exists }))
    }

    async fn copy(&self, request: Request<pb::CopyRequest>) -> Reply<pb::CopyResponse> {
        let pb::CopyRequest { allocation_id, src_path, dst_path: to, recursive, overwrite } =
            request.into_inner();
        check_path(&to)?;
        done(self.call(&allocation_id, src_path, Call::Copy { to, recursive, overwrite }).await)
    }

    async fn r#move(&self, request: Request<pb::MoveRequest>) -> Reply<pb::MoveResponse> {
        let pb::MoveRequest { allocation_id, src_path, dst_path: to, overwrite } = request.into_inner();
        check_path(&to)?;
        done(self.call(&allocation_id, src_path, Call::Move { to, overwrite }).await)
    }

    async fn chmod(&self, request: Request<pb::ChmodRequest>) -> Reply<pb::ChmodResponse> {
        let pb::ChmodRequest { allocation_id, path, mode, recursive } = request.into_inner();
        if mode > 0o7777 {
            return Err(Status::invalid_argument(format!("{mode:#o} is not a mode; the highest is 0o7777")));
        }
        done(self.call(&allocation_id, path, Call::Chmod { mode, recursive }).await)
    }

    async fn touch(&self, request: Request<pb::TouchRequest>) -> Reply<pb::TouchResponse> {
        let pb::TouchRequest { allocation_id, path, create, mtime_ns } = request.into_inner();
        done(
            self.call(
                &allocation_id,
                path,
                Call::Touch { create, mtime_ns: Some(mtime_ns).filter(|time| *time != 0) },
            )
            .await,
        )
    }

    async fn upload_archive(
        &self,
        request: Request<Streaming<pb::UploadArchiveRequest>>,
    ) -> Reply<pb::UploadArchiveResponse> {
        let options = copy::Options::read(request.metadata());
        done(self.upload(request.into_inner(), options).await)
    }

    async fn download_archive(
        &self,
        request: Request<pb::DownloadArchiveRequest>,
    ) -> Reply<Self::DownloadArchiveStream> {
        let options = copy::Options::read(request.metadata());
        self.download(request.into_inner(), options).await.map(Response::new)
    }
}
