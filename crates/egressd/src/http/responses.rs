//! The responses that egressd gives itself.

pub(super) fn forbidden(sentence: &str) -> Vec<u8> {
    own_response("403 Forbidden", sentence)
}

pub(super) fn own_response(status: &str, body: &str) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    format!("{head}\r\n\r\n{body}").into_bytes()
}
