//! HTTP with one repository: the scheme, redirects, time limits and retries.

use std::{cell::Cell, time::Duration};

use anyhow::{Result, anyhow, bail};
use base::{random, text::one_line};
use host::proxy;
use model::{config, image::DOCKER_HUB};
use reqwest::{Body, Client, Method, RequestBuilder, Response, StatusCode, Url, header};
use tokio::{runtime::Handle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Grants, Place,
    grants::{Applicant, Authorization, Challenge},
    trust,
};
use crate::DockerConfig;

const CONNECT_TIME: Duration = Duration::from_secs(15);
/// The pauses between them add up to about 4 s.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A registry that asks for a longer pause than this is not waited for.
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// Of a token or an error.
pub const MAX_REPLY_BYTES: u64 = 256 << 10;
/// For a front and the registry behind it, each with a token that has run out.
const MAX_CHALLENGES: usize = 4;

/// The registry gave no answer, as opposed to saying no.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot reach the registry: {cause}")]
pub struct Unreachable {
    cause: String,
    /// The least time before another attempt; `None` if that cannot help.
    pause: Option<Duration>,
}

impl From<reqwest::Error> for Unreachable {
    fn from(error: reqwest::Error) -> Self {
        // The root cause has no URL in it, and so no signed query and no proxy's password.
        let cause = one_line(&anyhow!(error.without_url()).root_cause().to_string());
        if cause.contains("invalid peer certificate") {
            let mend = "for a private authority, see images.ca_file and images.certs_dir";
            return Self { cause: format!("{cause}; {mend}"), pause: None };
        }
        let cause = cause.replace("tunnel error", "the proxy of HTTPS_PROXY did not connect to it");
        Self { cause, pause: Some(Duration::ZERO) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Pull,
    /// The node's own logins are not for every client to write with.
    Push {
        with_the_nodes_logins: bool,
    },
}

/// What one pull brings to each registry that it tries.
#[derive(Clone, Copy)]
pub struct Puller<'a> {
    pub settings: &'a config::Images,
    pub access: Access,
    /// From the request, which come before the node's own.
    pub credentials: Option<&'a DockerConfig>,
    /// Those of earlier pulls.
    pub grants: &'a Grants,
    pub deadline: Instant,
    pub cancelled: &'a CancellationToken,
}

impl Puller<'_> {
    pub(super) fn may_be_plain(&self, host: &str) -> bool {
        proxy::is_loopback(host) || self.settings.insecure_registries.iter().any(|listed| listed == host)
    }
}

pub struct Session<'a> {
    pub(super) client: Client,
    pub(super) puller: Puller<'a>,
    /// Those that this session uses.
    pub(super) grants: Grants,
    pub(super) place: Place,
    authority: String,
    attempts: Cell<u32>,
    /// How long the registry may be silent.
    pub(super) silence: Cell<Duration>,
    is_plain: Cell<bool>,
    /// Until the registry has answered by either scheme.
    may_turn_plain: Cell<bool>,
    /// Why the last attempts were given up, if that was for an outage.
    pub(super) outage: Cell<Option<Unreachable>>,
}

impl<'a> Session<'a> {
    /// With `has_fallback` there is somewhere else to turn, so a registry that fails its first
    /// request gets no second.
    pub fn new(place: Place, puller: Puller<'a>, has_fallback: bool) -> Result<Self> {
        let (settings, is_hub) = (puller.settings, place.host == DOCKER_HUB);
        let authority = if is_hub { "registry-1.docker.io" } else { &place.host }.to_owned();
        let client = Client::builder()
            .user_agent(concat!("holdfast/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIME.min(settings.idle_timeout));
        let client = if proxy::is_loopback(&authority) { client.no_proxy() } else { client };
        let client = trust::apply(client, &place.host, settings)?
            .build()
            .map_err(|error| anyhow!("cannot set up TLS: {}", anyhow!(error).root_cause()))?;
        puller.credentials.map(|given| given.stored(&place)).transpose()?;
        Ok(Self {
            client,
            puller,
            grants: Grants::default(),
            authority,
            attempts: Cell::new(if has_fallback { 1 } else { ATTEMPTS }),
            silence: Cell::new(settings.idle_timeout),
            is_plain: Cell::new(false),
            may_turn_plain: Cell::new(puller.may_be_plain(&place.host)),
            outage: Cell::default(),
            place,
        })
    }

    /// From now on, failures are retried even if there is a fallback.
    pub fn persevere(&self) {
        self.attempts.set(ATTEMPTS);
    }

    fn within_the_pull<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Puller { deadline, cancelled, settings, .. } = self.puller;
        // A time-out looks at the clock only when the work has to wait.
        let ended = (Instant::now() < deadline).then(|| {
            Handle::current().block_on(cancelled.run_until_cancelled(tokio::time::timeout_at(deadline, work)))
        });
        match ended {
            Some(Some(Ok(value))) => Ok(value),
            Some(None) => bail!("the import was called off"),
            _ => bail!(
                "the pull took more than {}, the limit images.pull_timeout",
                humantime::format_duration(settings.pull_timeout)
            ),
        }
    }

    pub fn wait<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let limit = self.silence.get();
        let silent = || Unreachable {
            cause: format!("no answer within {}", humantime::format_duration(limit)),
            pause: Some(Duration::ZERO),
        };
        let answered = self.within_the_pull(tokio::time::timeout(limit, step))?.map_err(|_| silent())?;
        Ok(answered.map_err(Unreachable::from)?)
    }

    pub fn retrying<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.repeat(attempt).inspect_err(|error| self.outage.set(error.downcast_ref().cloned()))
    }

    fn repeat<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for made in 1..self.attempts.get() {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let asked = error.downcast_ref().and_then(|failure: &Unreachable| failure.pause);
            let Some(asked) = asked.filter(|pause| *pause <= MAX_PAUSE) else { return Err(error) };
            tracing::debug!("{}: {error:#}; trying again", self.place.host);
            // A fleet that was turned away together must not come back together.
            let jitter = Duration::from_millis(random::bytes::<1>()[0].into());
            self.within_the_pull(tokio::time::sleep(asked.max(FIRST_PAUSE * (1 << (made - 1))) + jitter))?;
        }
        attempt()
    }

    /// The start of a body, up to `limit`.
    pub fn body(&self, mut response: Response, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < limit
            && let Some(chunk) = self.wait(response.chunk())?
        {
            bytes.extend(chunk);
        }
        Ok(bytes)
    }

    /// One attempt, for a path below the repository's, from byte `offset` on.
    pub fn get(&self, path: &str, accept: &str, offset: u64) -> Result<Response> {
        self.judged(self.request(Method::GET, path, accept, offset)?)
    }

    pub fn judged(&self, response: Response) -> Result<Response> {
        let grant = self.grant_for(response.url());
        self.accepted(response, grant.as_ref().map(|grant| &grant.applicant))
    }

    /// Answers challenges, and returns the last response whatever its status.
    pub fn request(&self, method: Method, path: &str, accept: &str, offset: u64) -> Result<Response> {
        let send = |url: &Url| {
            let mut request = self.client.request(method.clone(), url.clone()).header(header::ACCEPT, accept);
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            if method == Method::POST {
                request = request.header(header::CONTENT_LENGTH, 0);
            }
            self.wait(self.authorized(request, url).send())
        };
        let no_tls = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|failure: &Unreachable| failure.pause.is_some())
        };
        let mut response = match send(&self.url(path)?) {
            Err(error) if self.may_turn_plain.get() && no_tls(&error) => {
                self.is_plain.set(true);
                send(&self.url(path)?).inspect_err(|_| self.is_plain.set(false))?
            }
            sent => sent?,
        };
        self.may_turn_plain.set(false);

        let (mut sent_to, mut answered) = (self.url(path)?.origin(), Vec::new());
        for _ in 0..MAX_CHALLENGES {
            let url = response.url().clone();
            let is_new = response.status() == StatusCode::UNAUTHORIZED && !answered.contains(&url.origin());
            let Some(place) = self.place_at(&url).filter(|_| is_new) else { break };
            // After a redirect, what we hold for this host has not been tried yet.
            if url.origin() == sent_to || self.grant_for(&url).is_none() {
                self.answer(&url, &place, Challenge::of(&response), self.applicant(&url, &place)?)?;
                answered.push(url.origin());
            }
            (response, sent_to) = (send(&url)?, url.origin());
        }
        Ok(response)
    }

    /// reqwest drops the header on a redirect to another host, such as a blob's store.
    fn authorized(&self, request: RequestBuilder, url: &Url) -> RequestBuilder {
        match self.grant_for(url).as_ref().map(|grant| &grant.authorization) {
            Some(Authorization::Basic(user, password)) => request.basic_auth(user, Some(password)),
            Some(Authorization::Bearer(token)) => request.bearer_auth(token),
            None => request,
        }
    }

    /// A registry is silent for as long as it receives, so only the limit on the whole transfer applies.
    pub(super) fn put(&self, url: &Url, media_type: &str, bytes: u64, body: Body) -> Result<()> {
        let request = self.client.put(url.clone()).header(header::CONTENT_TYPE, media_type);
        let request = self.authorized(request.header(header::CONTENT_LENGTH, bytes).body(body), url);
        self.judged(self.within_the_pull(request.send())?.map_err(Unreachable::from)?).map(drop)
    }

    pub(super) fn url(&self, path: &str) -> Result<Url> {
        let scheme = if self.is_plain.get() { "http" } else { "https" };
        Ok(Url::parse(&format!("{scheme}://{}/v2/{}/{path}", self.authority, self.place.repository))?)
    }

    /// The repository that `url` is in: our own, or one that it has redirected us to.
    pub(super) fn place_at(&self, url: &Url) -> Option<Place> {
        let is_own = self.url("").is_ok_and(|own| own.origin() == url.origin());
        if is_own { Some(self.place.clone()) } else { Place::of_url(url) }
    }

    pub(super) fn accepted(&self, response: Response, applicant: Option<&Applicant>) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let seconds = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        let pause = Duration::from_secs(seconds.and_then(|seconds| seconds.parse().ok()).unwrap_or(0));
        let complaint = complaint(&self.body(response, MAX_REPLY_BYTES).unwrap_or_default());
        // Amazon's registry answers an expired login with 403.
        let is_denial = |applicant: &&Applicant| {
            status == StatusCode::UNAUTHORIZED
                || (status == StatusCode::FORBIDDEN && applicant.login.is_some())
        };
        if let Some(applicant) = applicant.filter(is_denial) {
            return Err(self.denied(applicant, complaint));
        }
        if status.is_server_error()
            || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status)
        {
            let said = complaint.map(|complaint| format!(": {complaint}")).unwrap_or_default();
            bail!(Unreachable { cause: format!("it answers {status}{said}"), pause: Some(pause) });
        }
        bail!("the registry says: {}", complaint.unwrap_or_else(|| status.to_string()))
    }
}

fn complaint(body: &[u8]) -> Option<String> {
    let document: serde_json::Value = serde_json::from_slice(body).ok()?;
    let errors = document.get("errors")?.as_array()?;
    let messages: Vec<&str> = errors.iter().filter_map(|error| error.get("message")?.as_str()).collect();
    (!messages.is_empty()).then(|| one_line(&messages.join("; ")))
}
