//! Converts errors to the gRPC statuses that a TensorFlow client expects.

use http::HeaderMap;
use tensorlane_base::{Error, ErrorKind, error};
use tonic::{Code, Status};

/// Clients refuse more than 8 kB of headers. These limits count bytes after percent-encoding.
const MAX_MESSAGE: usize = 5500;
const MAX_NODE_NAME: usize = 1000;

/// The error's text, followed by a `{{node NAME}}` tag for the first node that it names.
/// TensorFlow's Python client uses the tag to show where that node was created.
pub fn message(error: &Error) -> String {
    let text = error.to_string();
    let kept = cut(&text, MAX_MESSAGE);
    let mut message = if kept.len() < text.len() { format!("{kept}...") } else { kept.into() };
    let mut names = text.split("node '").skip(1).filter_map(|rest| rest.split_once('\''));
    let node = names
        .find(|(_, rest)| rest.starts_with(" (") || rest.starts_with(')'))
        .map(|(name, _)| name);
    if let Some(node) = node.filter(|node| cut(node, MAX_NODE_NAME) == *node) {
        message += &format!("\n\t [[{{{{node {node}}}}}]]");
    }
    message
}

fn cut(text: &str, mut room: usize) -> &str {
    for (at, c) in text.char_indices() {
        let is_plain = c.is_ascii_alphanumeric() || "/_.,:'()".contains(c);
        match room.checked_sub(if is_plain { 1 } else { 3 * c.len_utf8() }) {
            Some(left) => room = left,
            None => return &text[..at],
        }
    }
    text
}

/// Writes a call's status to its trailers.
pub fn write(error: Option<&Error>, headers: &mut HeaderMap) {
    let status = error.map_or(Status::ok(""), |error| match error.kind() {
        // The client would take `UNAVAILABLE` for a broken connection, and retry silently.
        ErrorKind::Unavailable => Status::aborted(message(error)),
        kind => Status::new(Code::from_i32(kind as i32), message(error)),
    });
    // `add_header` escapes any bytes that a header cannot hold, so it does not fail.
    let _ = status.add_header(headers);
}

pub fn broken_stream(why: h2::Error) -> Error {
    error!(Cancelled, "the request was broken off: {why}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_node_is_tagged() {
        let error = error!(NotFound, "no node 'a' for node 'b/c' (Neg), or node 'd' (Neg)");
        assert_eq!(message(&error), format!("{error}\n\t [[{{{{node b/c}}}}]]"));
        assert!(message(&error!(NotFound, "unknown ops: X (node 'x')")).contains("{{node x}}"));
        assert_eq!(message(&error!(NotFound, "no node 'a'")), "no node 'a'");
    }

    #[test]
    fn a_status_stays_under_7_kb_once_escaped() {
        for filler in ["x", " ", "é", "%"] {
            for name in [10, 330, 5000].map(|len| filler.repeat(len)) {
                let error = error!(Internal, "node '{name}' (Neg): {}", filler.repeat(9000));
                let mut headers = HeaderMap::new();
                write(Some(&error), &mut headers);
                assert!((5000..7000).contains(&headers["grpc-message"].len()));
            }
        }
    }
}
