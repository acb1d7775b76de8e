//! Lists in pages, the newest first. Pure.

use std::collections::BTreeMap;

use tonic::Status;

const MAX_PAGE_SIZE: usize = 200;
/// A page closes at this size, which keeps it under the 4 MiB that gRPC clients accept.
const PAGE_BYTES: usize = 1 << 20;

type Labels = BTreeMap<String, String>;

/// An empty namespace stands for all.
pub fn matches(wanted_namespace: &str, wanted: &Labels, namespace: &str, labels: &Labels) -> bool {
    (wanted_namespace.is_empty() || wanted_namespace == namespace)
        && wanted.iter().all(|(name, value)| labels.get(name) == Some(value))
}

/// Returns the page with the next one's cursor, which is empty after the last. `created` gives an
/// item's time and id. A cursor is a place in that order, so it holds while items come and go.
/// `items` is left to start with the page's own, in its order.
pub fn page<T, M: prost::Message>(
    items: &mut Vec<T>,
    cursor: &str,
    size: i32,
    created: impl Fn(&T) -> (u64, &String),
    encode: impl Fn(&T) -> M,
) -> Result<(Vec<M>, String), Status> {
    let place = |item: &T| {
        let (unix_ms, id) = created(item);
        format!("{unix_ms:020}-{id}")
    };
    if !cursor.is_empty()
        && cursor.split_once('-').is_none_or(|(time, _)| time.len() != 20 || time.parse::<u64>().is_err())
    {
        return Err(Status::invalid_argument("the cursor is not one that this node gave out"));
    }
    items.retain(|item| cursor.is_empty() || place(item).as_str() < cursor);
    items.sort_by_cached_key(|item| std::cmp::Reverse(place(item)));
    let size =
        usize::try_from(size).ok().filter(|size| (1..MAX_PAGE_SIZE).contains(size)).unwrap_or(MAX_PAGE_SIZE);
    let (mut page, mut bytes) = (Vec::new(), 0);
    for item in items.iter() {
        let message = encode(item);
        bytes += message.encoded_len();
        page.push(message);
        if (page.len() == size || bytes >= PAGE_BYTES) && page.len() < items.len() {
            return Ok((page, place(item)));
        }
    }
    Ok((page, String::new()))
}
