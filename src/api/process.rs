//! Commands in a running sandbox. Output is read only as fast as the client takes it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use base::{signal, text::quoted};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use guest::protocol::{Message, Size, Workload};
use model::sandbox::{Record, check_command, usage::RAISE_STORAGE};
use node::session::{self, Requests, Session, SessionError};
use tokio::{
    sync::{Mutex, Semaphore, mpsc},
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use wire::pb::{
    sandbox as pb,
    sandbox::{process_request::Payload as Input, process_response::Payload as Output},
};

use super::{
    Api, CALLS, Replies,
    errors::{IntoStatus, OrStatus},
};

/// Of each stream in the reply to `Exec`, which must stay under the 4 MiB that clients accept.
const MAX_EXEC_OUTPUT_BYTES: usize = 1 << 20;
/// Input that the command has not read yet. Within this much, a signal overtakes it.
const INPUT_QUEUE_BYTES: u32 = 1 << 20;
/// After the time limit, for the helper to kill the command and pass on the rest of its output.
const KILL_TIME: Duration = Duration::from_secs(5);
/// The call stays open after the exit while input comes at least this often. grpc.aio would lose the
/// exit code if one of its writes failed.
const INPUT_GAP: Duration = Duration::from_millis(200);
/// As timeout(1) has it.
const TIMED_OUT: i32 = 124;
const KILLED: i32 = 137;

type Outbox = mpsc::Sender<Result<pb::ProcessResponse, Status>>;

pub fn size(size: pb::TerminalResize) -> Size {
    let fit = |cells: u32, default| if cells == 0 { default } else { cells.try_into().unwrap_or(u16::MAX) };
    Size { columns: fit(size.cols, 80), rows: fit(size.rows, 24) }
}

async fn opening(inputs: &mut Streaming<pb::ProcessRequest>) -> Result<pb::ProcessOpen, Status> {
    let first = timeout(session::ANSWER_TIME, inputs.message()).await.unwrap_or(Ok(None))?;
    match first.and_then(|first| first.payload) {
        Some(Input::Open(open)) => Ok(open),
        _ => Err(Status::invalid_argument("the first message must be an open")),
    }
}

impl Api {
    pub(super) async fn run_process(
        &self,
        mut inputs: Streaming<pb::ProcessRequest>,
        is_detached: bool,
    ) -> Result<Replies<pb::ProcessResponse>, Status> {
        let open = opening(&mut inputs).await?;
        self.start_process(open, inputs, is_detached).await
    }

    pub(super) async fn run_to_the_end(
        &self,
        request: pb::ExecRequest,
        is_detached: bool,
    ) -> Result<pb::ExecResponse, Status> {
        let open =
            pb::ProcessOpen { spec: request.spec, allocation_id: request.allocation_id, initial_size: None };
        let (mut events, mut reply) =
            (self.start_process(open, stream::empty(), is_detached).await?, pb::ExecResponse::default());
        let keep = |kept: &mut Vec<u8>, data: Vec<u8>| {
            let room = MAX_EXEC_OUTPUT_BYTES - kept.len();
            kept.extend(&data[..data.len().min(room)]);
            data.len() > room
        };
        while let Some(event) = events.next().await {
            match event?.payload {
                Some(Output::Stdout(data)) => reply.stdout_truncated |= keep(&mut reply.stdout, data),
                Some(Output::Stderr(data)) => reply.stderr_truncated |= keep(&mut reply.stderr, data),
                Some(Output::Exit(exit)) => reply.exit_code = exit.exit_code,
                _ => {}
            }
        }
        Ok(reply)
    }

    /// Returns once all of the input has been handed over.
    pub(super) async fn attach(&self, mut inputs: Streaming<pb::ProcessRequest>) -> Result<(), Status> {
        let sandbox = self.sandbox(&opening(&mut inputs).await?.allocation_id)?;
        let Session { mut replies, requests, side } = sandbox.open_session(true).await.or_status()?;
        replies.expect(Message::Started).await.or_status()?;
        forward(inputs, requests, &Mutex::new(side)).await
    }

    async fn start_process(
        &self,
        open: pb::ProcessOpen,
        inputs: impl Stream<Item = Result<pb::ProcessRequest, Status>> + Send + Unpin + 'static,
        is_detached: bool,
    ) -> Result<Replies<pb::ProcessResponse>, Status> {
        let pb::ExecSpec { argv, env, cwd, timeout_seconds, tty, user } = open.spec.unwrap_or_default();
        check_command(&argv, &env, &cwd, &user).map_err(Status::invalid_argument)?;
        if argv.is_empty() || timeout_seconds < 0 {
            return Err(Status::invalid_argument(
                "a command needs an argv, and a time-out that is not negative",
            ));
        }
        if is_detached && (tty || timeout_seconds > 0) {
            return Err(Status::invalid_argument(
                "a detached command can have neither a terminal nor a time-out",
            ));
        }
        let limit = (timeout_seconds > 0)
            .then(|| Duration::from_secs(timeout_seconds.unsigned_abs().min(u32::MAX.into())));
        let workload = Workload {
            argv,
            env: env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cwd,
            user,
            has_input: true,
            terminal: tty.then(|| size(open.initial_size.unwrap_or_default())),
            secret_files: Vec::new(),
        };
        let sandbox = self.sandbox(&open.allocation_id)?;
        let mut session = sandbox.open_session(false).await.or_status()?;
        if is_detached { session.detach(workload).await } else { session.start(workload).await }
            .or_status()?;
        let (outbox, events) = mpsc::channel(2);
        tokio::spawn(attend(session, inputs, outbox, limit));
        let api = self.clone();
        Ok(ReceiverStream::new(events)
            .and_then(move |event| api.clone().explain_failure(sandbox.record(), event))
            .boxed())
    }

    /// A program that fails on a full root cannot know which limit to name.
    async fn explain_failure(
        self,
        record: Arc<Record>,
        mut event: pb::ProcessResponse,
    ) -> Result<pb::ProcessResponse, Status> {
        if let Some(Output::Exit(exit)) = &mut event.payload
            && exit.exit_code != 0
            && exit.message.is_empty()
        {
            let complaint =
                CALLS.run(move || self.node.machine.storage(&record)?.complaint(record.spec.storage_limit?));
            exit.message =
                complaint.await.map(|full| format!("{full}. To mend: {RAISE_STORAGE}")).unwrap_or_default();
        }
        Ok(event)
    }
}

/// Owns the session, so however this ends, the helper learns of it.
async fn attend(
    Session { replies, requests, side }: Session,
    inputs: impl Stream<Item = Result<pb::ProcessRequest, Status>> + Unpin,
    outbox: Outbox,
    limit: Option<Duration>,
) {
    let (side, deadline) = (Mutex::new(side), limit.map(|limit| Instant::now() + limit));
    let is_sending = AtomicBool::new(true);
    let mut inputs = inputs.fuse().inspect(|request| {
        if matches!(request, Ok(pb::ProcessRequest { payload: Some(Input::CloseStdin(true)) })) {
            is_sending.store(false, Ordering::Relaxed);
        }
    });
    let input = async {
        forward(&mut inputs, requests, &side).await?;
        std::future::pending().await
    };
    let timer = async {
        if let Some(deadline) = deadline {
            sleep_until(deadline).await;
            side.lock().await.send(&Message::Kill).await.ok();
        }
        std::future::pending().await
    };
    let last = tokio::select! {
        () = outbox.closed() => return,
        failed = input => failed,
        never = timer => never,
        exit = relay(replies, &outbox, deadline.zip(limit)) => exit,
    };
    drop(side);
    outbox.send(last.map(|exit| pb::ProcessResponse { payload: Some(Output::Exit(exit)) })).await.ok();
    let drain = async {
        while is_sending.load(Ordering::Relaxed) {
            let Ok(Some(Ok(_))) = timeout(INPUT_GAP, inputs.next()).await else { break };
        }
    };
    timeout(session::ANSWER_TIME, drain).await.ok();
}

async fn relay(
    mut replies: session::Replies,
    outbox: &Outbox,
    time_limit: Option<(Instant, Duration)>,
) -> Result<pb::ExecExit, Status> {
    let timed_out = |limit: Duration| pb::ExecExit {
        exit_code: TIMED_OUT,
        message: format!("it timed out after {} s", limit.as_secs()),
    };
    let mut output = Output::Ready(pb::ProcessReady {});
    loop {
        outbox
            .send(Ok(pb::ProcessResponse { payload: Some(output) }))
            .await
            .map_err(|_| Status::cancelled("the client has gone"))?;
        let reply = match time_limit {
            Some((deadline, limit)) => match timeout_at(deadline + KILL_TIME, replies.next()).await {
                Ok(Ok(Message::Exited { code: KILLED })) if Instant::now() >= deadline => {
                    return Ok(timed_out(limit));
                }
                Ok(reply) => reply,
                Err(_) => return Ok(timed_out(limit)),
            },
            None => replies.next().await,
        };
        output = match reply {
            Ok(Message::Data { bytes }) => Output::Stdout(bytes.0),
            Ok(Message::Stderr { bytes }) => Output::Stderr(bytes.0),
            Ok(Message::Exited { code }) => {
                return Ok(pb::ExecExit { exit_code: code, message: String::new() });
            }
            // The SDK makes no exception of its own from an error in mid-stream.
            Err(ended @ SessionError::NotRunning(_)) => {
                let message = format!("the command was cut short, since {ended}");
                return Ok(pb::ExecExit { exit_code: KILLED, message });
            }
            other => return Err(other.err().unwrap_or(SessionError::Broken).into_status()),
        };
    }
}

/// Passes the client's messages on. The end of them is the end of the input.
async fn forward(
    mut inputs: impl Stream<Item = Result<pb::ProcessRequest, Status>> + Unpin,
    mut requests: Requests,
    side: &Mutex<Requests>,
) -> Result<(), Status> {
    let ((queue, mut queued), room) =
        (mpsc::unbounded_channel(), Arc::new(Semaphore::new(INPUT_QUEUE_BYTES as usize)));
    let receive = async move {
        let mut queue = Some(queue);
        while let Some(request) = inputs.next().await {
            let urgent = match request?.payload {
                Some(Input::Stdin(data)) => {
                    // The least charge bounds the number of pieces as well.
                    let charge = u32::try_from(data.len()).unwrap_or(u32::MAX).clamp(256, INPUT_QUEUE_BYTES);
                    let place = room.clone().acquire_many_owned(charge).await;
                    queue.as_ref().map(|queue| queue.send((data, place)));
                    continue;
                }
                Some(Input::CloseStdin(close)) => {
                    queue.take_if(|_| close);
                    continue;
                }
                Some(Input::Resize(new)) => Message::Resize { size: size(new) },
                Some(Input::Signal(pb::ProcessSignal { signal: name })) => Message::Signal {
                    signal: signal::parse(&name).ok_or_else(|| {
                        Status::invalid_argument(format!("{} is not a signal", quoted(&name)))
                    })?,
                },
                Some(Input::Open(_)) | None => {
                    return Err(Status::invalid_argument("only the first message may be an open"));
                }
            };
            side.lock().await.send(&urgent).await.ok();
        }
        Ok(())
    };
    let feed = async {
        // A command need not read its input, so a failure here is none of the call's.
        while let Some((data, _place)) = queued.recv().await {
            requests.send_data(&data).await.ok();
        }
        requests.send(&Message::Done).await.ok();
        Ok(())
    };
    tokio::try_join!(receive, feed).map(drop)
}
