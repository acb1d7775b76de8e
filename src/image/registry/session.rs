//! HTTP with one repository: the scheme, authorization, time limits and retries.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, header};
use serde::Deserialize;
use tokio::{runtime::Handle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    DOCKER_HUB, Place,
    login::{self, DockerConfig, Login},
    trust,
};
use crate::{
    config,
    host::{facts, proxy, tool::one_line},
};

const CONNECT_TIME: Duration = Duration::from_secs(15);
/// The pauses between them add up to about 4 s.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A registry that asks for a longer pause than this is not waited for.
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// Of a token or an error.
const MAX_REPLY_BYTES: u64 = 256 << 10;

/// The registry gave no answer, as opposed to saying no.
#[derive(Debug, thiserror::Error)]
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

#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub deadline: Instant,
    pub cancelled: &'a CancellationToken,
    /// There is somewhere else to turn, so a registry that fails its first request gets no second.
    pub has_fallback: bool,
}

enum Authorization {
    Basic(String, String),
    Bearer(String),
}

pub struct Session<'a> {
    client: Client,
    place: Place,
    authority: String,
    settings: config::Images,
    /// From the request, which comes before the node's own.
    given: Option<Login>,
    patience: Patience<'a>,
    attempts: Cell<u32>,
    is_plain: Cell<bool>,
    /// Until the registry has answered by either scheme.
    may_turn_plain: Cell<bool>,
    authorization: RefCell<Option<Authorization>>,
}

impl<'a> Session<'a> {
    pub fn new(
        place: Place,
        settings: &config::Images,
        credentials: Option<&DockerConfig>,
        patience: Patience<'a>,
    ) -> Result<Self> {
        let authority =
            if place.host == DOCKER_HUB { "registry-1.docker.io" } else { &place.host }.to_owned();
        let is_loopback = proxy::is_loopback(&authority);
        let client = Client::builder()
            .user_agent(concat!("holdfast/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIME.min(settings.idle_timeout));
        let client = if is_loopback { client.no_proxy() } else { client };
        let client = trust::apply(client, &place.host, settings)?
            .build()
            .map_err(|error| anyhow!("cannot set up TLS: {}", anyhow!(error).root_cause()))?;
        Ok(Self {
            client,
            authority,
            settings: settings.clone(),
            given: credentials.map(|given| given.stored(&place.host)).transpose()?.flatten(),
            attempts: Cell::new(if patience.has_fallback { 1 } else { ATTEMPTS }),
            patience,
            is_plain: Cell::new(false),
            may_turn_plain: Cell::new(is_loopback || settings.insecure_registries.contains(&place.host)),
            authorization: RefCell::default(),
            place,
        })
    }

    /// From now on, failures are retried even if there is a fallback.
    pub fn persevere(&self) {
        self.attempts.set(ATTEMPTS);
    }

    fn within_the_pull<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Patience { deadline, cancelled, .. } = self.patience;
        // A time-out looks at the clock only when the work has to wait.
        let ended = (Instant::now() < deadline).then(|| {
            Handle::current().block_on(cancelled.run_until_cancelled(tokio::time::timeout_at(deadline, work)))
        });
        match ended {
            Some(Some(Ok(value))) => Ok(value),
            Some(None) => bail!("the import was called off"),
            _ => bail!(
                "the pull took more than {}, the limit images.pull_timeout",
                humantime::format_duration(self.settings.pull_timeout)
            ),
        }
    }

    pub fn wait<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let limit = self.settings.idle_timeout;
        let silent = || Unreachable {
            cause: format!("no answer within {}", humantime::format_duration(limit)),
            pause: Some(Duration::ZERO),
        };
        let answered = self.within_the_pull(tokio::time::timeout(limit, step))?.map_err(|_| silent())?;
        Ok(answered.map_err(Unreachable::from)?)
    }

    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for made in 1..self.attempts.get() {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let asked = error.downcast_ref().and_then(|failure: &Unreachable| failure.pause);
            let Some(asked) = asked.filter(|pause| *pause <= MAX_PAUSE) else { return Err(error) };
            tracing::debug!("{}: {error:#}; trying again", self.place.host);
            // A fleet that was turned away together must not come back together.
            let jitter = Duration::from_millis(facts::random::<1>()[0].into());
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
        let send = || {
            let scheme = if self.is_plain.get() { "http" } else { "https" };
            let url = format!("{scheme}://{}/v2/{}/{path}", self.authority, self.place.repository);
            let mut request = self.client.get(url).header(header::ACCEPT, accept);
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            // reqwest drops it on a redirect to another host, such as a blob's store.
            let request = match &*self.authorization.borrow() {
                Some(Authorization::Basic(user, password)) => request.basic_auth(user, Some(password)),
                Some(Authorization::Bearer(token)) => request.bearer_auth(token),
                None => request,
            };
            self.wait(request.send())
        };
        let no_tls = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|failure: &Unreachable| failure.pause.is_some())
        };
        let mut response = match send() {
            Err(error) if self.may_turn_plain.get() && no_tls(&error) => {
                self.is_plain.set(true);
                send().inspect_err(|_| self.is_plain.set(false))?
            }
            sent => sent?,
        };
        self.may_turn_plain.set(false);

        let mut login = None;
        if response.status() == StatusCode::UNAUTHORIZED && self.is_from_the_registry(&response) {
            login = match &self.given {
                Some(given) => Some(given.clone()),
                None => login::find(&self.place.host, self.settings.auth_file.as_deref())?,
            };
            self.authorization.replace(Some(self.answer_challenge(&response, login.as_ref())?));
            response = send()?;
        }
        self.accepted(response, login.as_ref())
    }

    /// Whoever it has redirected us to is given no credentials.
    fn is_from_the_registry(&self, response: &Response) -> bool {
        let scheme = if self.is_plain.get() { "http" } else { "https" };
        Url::parse(&format!("{scheme}://{}", self.authority))
            .is_ok_and(|own| own.origin() == response.url().origin())
    }

    fn answer_challenge(&self, response: &Response, login: Option<&Login>) -> Result<Authorization> {
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE);
        let mut challenges = headers
            .iter()
            .filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok())
            .flatten();
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let challenge = match (bearer, login) {
            (_, Some(Login::Token(token))) => return Ok(Authorization::Bearer(token.clone())),
            (None, Some(Login::Password(user, password))) => {
                return Ok(Authorization::Basic(user.clone(), password.clone()));
            }
            (None, _) => return Err(self.denied(login)),
            (Some(challenge), _) => challenge,
        };
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let realm = realm.context("the registry names no token service")?;
        ensure!(
            realm.scheme() == "https" || self.is_plain.get(),
            "the registry's token service does not use HTTPS"
        );
        let mut fields = vec![("scope", format!("repository:{}:pull", self.place.repository))];
        fields.extend(parameter("service").map(|service| ("service", service)));
        let request = match login {
            Some(Login::Refresh(token)) => {
                let grant =
                    [("grant_type", "refresh_token"), ("client_id", "holdfast"), ("refresh_token", token)];
                fields.extend(grant.map(|(name, value)| (name, value.to_owned())));
                self.client.post(realm).form(&fields)
            }
            Some(Login::Password(user, password)) => {
                self.client.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            _ => self.client.get(realm).query(&fields),
        };
        self.fetch_token(request, login).context("its token service").map(Authorization::Bearer)
    }

    fn fetch_token(&self, request: RequestBuilder, login: Option<&Login>) -> Result<String> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let body = self.body(self.accepted(self.wait(request.send())?, login)?, MAX_REPLY_BYTES)?;
        let grant = serde_json::from_slice::<Grant>(&body).ok();
        grant.and_then(|grant| grant.token.or(grant.access_token)).context("it gave no token")
    }

    fn denied(&self, login: Option<&Login>) -> anyhow::Error {
        let (host, file) = (&self.place.host, login::file(self.settings.auth_file.as_deref()));
        match login {
            Some(_) if self.given.is_some() => {
                anyhow!(
                    "the registry has no such image, or does not take the request's credentials for {host}"
                )
            }
            Some(_) => anyhow!(
                "the registry has no such image, or does not take the credentials for {host} in {}",
                file.display()
            ),
            None => anyhow!(
                "the registry has no such public image, and {} has no credentials for {host}; add them with `docker login` or `skopeo login --authfile`",
                file.display()
            ),
        }
    }

    fn accepted(&self, response: Response, login: Option<&Login>) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED {
            return Err(self.denied(login));
        }
        let seconds = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        let pause = Duration::from_secs(seconds.and_then(|seconds| seconds.parse().ok()).unwrap_or(0));
        let complaint = complaint(&self.body(response, MAX_REPLY_BYTES).unwrap_or_default());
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
