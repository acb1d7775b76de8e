//! `/metrics`, `/health` and `/ready`, over HTTP on loopback. Any local user can reach them, so
//! they change nothing and name no sandbox, and what a client can hold is bounded.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Bytes, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::Api;
use crate::{
    host::{blocking, lock},
    report::metrics,
};

const MAX_CONNECTIONS: usize = 64;
/// For a whole connection, which serves one request. It is Prometheus's own default.
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const BIND_RETRY: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";

/// A scrape reads the disk. While that is stalled, further ones must not take a thread each.
static SCRAPING: Semaphore = Semaphore::const_new(2);

impl Api {
    /// A port that is taken is a warning, since sandboxes matter more than their metrics.
    pub async fn serve_monitoring(self, address: SocketAddr) {
        let listener = loop {
            let bound = TcpListener::bind(address).await;
            let trouble = bound.as_ref().err().map(|error| {
                format!("there are no metrics: cannot listen on {address}: {error}; set metrics.listen to another port")
            });
            let before = std::mem::replace(&mut *lock(&self.node.monitoring_trouble), trouble.clone());
            trouble.filter(|_| before.is_none()).inspect(|trouble| tracing::warn!("{trouble}"));
            match bound {
                Ok(listener) => break listener,
                Err(_) => sleep(BIND_RETRY).await,
            }
        };
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = connections.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let api = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| api.respond(request));
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .max_buf_size(16 << 10)
                    .serve_connection(TokioIo::new(stream), service);
                timeout(CONNECTION_TIME, connection).await.ok();
                drop(place);
            });
        }
    }

    async fn respond<B>(&self, request: Request<B>) -> Result<Response<Full<Bytes>>, Infallible> {
        let (status, kind, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => match self.scrape().await {
                Ok(page) => (StatusCode::OK, metrics::CONTENT_TYPE, page),
                Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, "see `holdfast status`\n".into()),
            },
            (&Method::GET | &Method::HEAD, path @ ("/health" | "/ready")) => {
                match self.objection(path == "/ready") {
                    None => (StatusCode::OK, TEXT, "ok\n".into()),
                    Some(why) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, why + "\n"),
                }
            }
            (&Method::GET | &Method::HEAD, _) => {
                (StatusCode::NOT_FOUND, TEXT, "try /metrics, /health or /ready\n".into())
            }
            _ => (StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".into()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        Ok(response)
    }

    async fn scrape(&self) -> anyhow::Result<String> {
        let (api, turn) = (self.clone(), SCRAPING.acquire().await?);
        blocking(move || (metrics::render(&api.node, api.link.as_deref()), turn).0).await
    }

    fn objection(&self, to_new_work: bool) -> Option<String> {
        let snapshot = self.node.book.snapshot();
        let missing =
            self.node.config.required_capabilities.iter().filter(|key| !snapshot.has((*key).clone()));
        let missing: Vec<String> = missing.map(ToString::to_string).collect();
        if !snapshot.ready {
            Some("warming up".into())
        } else if !missing.is_empty() {
            Some(format!("missing: {}", missing.join(", ")))
        } else {
            (to_new_work && self.node.sandboxes.is_draining()).then(|| "draining".into())
        }
    }
}
