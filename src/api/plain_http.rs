//! A server of a few read-only pages, for callers who are not trusted: what one can hold is bounded.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

const MAX_CONNECTIONS: usize = 64;
/// For a whole connection, which serves one request. It is Prometheus's own default.
const CONNECTION_TIME: Duration = Duration::from_secs(10);

pub struct Page {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub body: String,
}

impl Page {
    pub fn line(status: StatusCode, text: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{text}\n") }
    }

    /// The answer to a health check.
    pub fn verdict(objection: Option<String>) -> Self {
        objection.map_or_else(
            || Self::line(StatusCode::OK, "ok"),
            |why| Self::line(StatusCode::SERVICE_UNAVAILABLE, &why),
        )
    }
}

/// Serves for ever the pages that `page_at` makes for a path.
pub async fn serve<F: Future<Output = Page> + Send>(
    listener: TcpListener,
    page_at: impl Fn(String) -> F + Send + Sync + 'static,
) {
    let (connections, page_at) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(page_at));
    while let Ok(place) = connections.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let page_at = page_at.clone();
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service_fn(|request| respond(request, &*page_at)));
            timeout(CONNECTION_TIME, connection).await.ok();
            drop(place);
        });
    }
}

async fn respond<F: Future<Output = Page>>(
    request: Request<Incoming>,
    page_at: &impl Fn(String) -> F,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let page = match *request.method() {
        Method::GET | Method::HEAD => page_at(request.uri().path().into()).await,
        _ => Page::line(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served"),
    };
    let mut response = Response::new(Full::from(page.body));
    *response.status_mut() = page.status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(page.content_type));
    Ok(response)
}
