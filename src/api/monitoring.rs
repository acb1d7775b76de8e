//! `/metrics`, `/health` and `/ready`, over HTTP. They ask for no login, so
//! they change nothing and name no sandbox.

use std::{net::SocketAddr, time::Duration};

use base::Lane;
use hyper::StatusCode;
use tokio::{net::TcpListener, time::sleep};

use super::{
    Api,
    plain_http::{self, Page},
};
use crate::metrics;

const BIND_RETRY: Duration = Duration::from_secs(5);

/// A scrape reads the disk. While that is stalled, further ones must not take a thread each.
static SCRAPES: Lane = Lane::new(2);

impl Api {
    /// A port that is taken is a warning, since sandboxes matter more than their metrics.
    pub async fn serve_monitoring(self, address: SocketAddr) {
        let listener = loop {
            let bound = TcpListener::bind(address).await;
            let explain =
                |error| format!("cannot listen on {address}: {error}; set metrics.listen to another port");
            self.node.monitoring.note(bound.as_ref().err().map(explain));
            match bound {
                Ok(listener) => break listener,
                Err(_) => sleep(BIND_RETRY).await,
            }
        };
        plain_http::serve(listener, move |path| self.clone().page_at(path)).await;
    }

    async fn page_at(self, path: String) -> Page {
        match path.as_str() {
            "/metrics" => match self.scrape().await {
                Ok(body) => Page { status: StatusCode::OK, content_type: metrics::CONTENT_TYPE, body },
                Err(_) => Page::line(StatusCode::INTERNAL_SERVER_ERROR, "see `holdfast status`"),
            },
            "/health" | "/ready" => Page::verdict(self.objection(path == "/ready")),
            _ => Page::line(StatusCode::NOT_FOUND, "try /metrics, /health or /ready"),
        }
    }

    async fn scrape(&self) -> anyhow::Result<String> {
        let api = self.clone();
        SCRAPES.run(move || api.status().and_then(|status| metrics::render(&api.node, &status))).await
    }

    fn objection(&self, to_new_work: bool) -> Option<String> {
        let snapshot = self.node.ledger.snapshot();
        let missing =
            self.node.config.required_capabilities.iter().filter(|key| !snapshot.has((*key).clone()));
        let missing: Vec<String> = missing.map(ToString::to_string).collect();
        let is_draining = to_new_work && self.node.admission.is_draining();
        if !snapshot.ready {
            Some("warming up".into())
        } else if !missing.is_empty() {
            Some(format!("{}missing: {}", if is_draining { "draining; " } else { "" }, missing.join(", ")))
        } else {
            is_draining.then(|| "draining".into())
        }
    }
}
