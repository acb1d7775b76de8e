//! The loader's `/health` and `/ready`. The port may be open to the network, so the answers name
//! states and capabilities only, and callers cannot make the agent work harder.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use hyper::StatusCode;
use tokio::{
    net::TcpListener,
    sync::{Mutex, watch},
};

use super::{service, upgrade::Outcome};
use crate::api::plain_http::{self, Page};

/// How long one answer of the agent's serves.
const FRESH_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Look {
    at: Instant,
    /// Why the agent is not healthy.
    ailment: Option<String>,
    has_stale_labels: bool,
}

/// The answer of a loader that removes the agent, on both paths: what is still in the way, if anything is.
pub async fn serve_removal(listener: TcpListener, obstacle: watch::Receiver<Option<String>>) {
    let page_at = move |path: String| match path.as_str() {
        "/health" | "/ready" => Page::verdict(obstacle.borrow().clone()),
        _ => no_such_page(),
    };
    plain_http::serve(listener, move |path| std::future::ready(page_at(path))).await;
}

fn no_such_page() -> Page {
    Page::line(StatusCode::NOT_FOUND, "try /health or /ready")
}

#[derive(Default)]
pub struct Health {
    outcome: OnceLock<Outcome>,
    last: Mutex<Option<Look>>,
}

impl Health {
    pub fn settle(&self, outcome: Outcome) {
        self.outcome.set(outcome).ok();
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        plain_http::serve(listener, move |path| self.clone().page_at(path)).await;
    }

    async fn page_at(self: Arc<Self>, path: String) -> Page {
        Page::verdict(match (path.as_str(), self.outcome.get()) {
            ("/health", _) => self.look().await.ailment,
            ("/ready", None) => Some("installing".into()),
            ("/ready", Some(Outcome::RolledBack)) => Some("rolled back; the loader's log says why".into()),
            ("/ready", Some(Outcome::Installed)) => {
                let look = self.look().await;
                look.ailment
                    .or(look.has_stale_labels.then(|| "the agent cannot write its Node's labels".into()))
            }
            _ => return no_such_page(),
        })
    }

    async fn look(&self) -> Look {
        let mut last = self.last.lock().await;
        if let Some(look) = last.as_ref().filter(|look| look.at.elapsed() < FRESH_TIME) {
            return look.clone();
        }
        let status = service::status().await;
        let ailment = match &status {
            Err(error) => Some(error.to_string()),
            Ok(status) if !status.ready => Some("warming up".into()),
            Ok(status) => {
                (!status.healthy).then(|| format!("missing: {}", service::missing(status).join(", ")))
            }
        };
        let has_stale_labels =
            status.is_ok_and(|status| status.kubernetes.is_some_and(|cluster| !cluster.connected));
        last.insert(Look { at: Instant::now(), ailment, has_stale_labels }).clone()
    }
}
