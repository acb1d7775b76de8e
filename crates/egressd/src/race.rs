//! Trying several ways to the same end, as clients do with addresses and resolvers.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};

/// More than a round trip to anywhere, so that a working address is hardly ever passed over.
pub const CONNECT_HEAD_START: Duration = Duration::from_millis(500);

/// Starts each attempt when the one before has failed or has had `head_start`, and returns the
/// first success, or else the first failure.
pub async fn first_success<T, F: Future<Output = io::Result<T>>>(
    attempts: Vec<F>,
    head_start: Duration,
) -> io::Result<T> {
    let (mut waiting, mut running, mut failure) = (attempts.into_iter(), FuturesUnordered::new(), None);
    loop {
        running.extend(waiting.next());
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(value)) => return Ok(value),
                Some(Err(error)) => drop(failure.get_or_insert(error)),
                None => return Err(failure.unwrap_or_else(|| io::ErrorKind::NotFound.into())),
            },
            () = tokio::time::sleep(head_start), if waiting.len() > 0 => {}
        }
    }
}
