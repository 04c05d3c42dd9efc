//! GraphDefs and SavedModels in protobuf's text format.
//!
//! prost-reflect can parse it, but recurses without limit, rejects any field that our schema omits,
//! and reports errors without a position. So a first pass bounds the nesting, removes the fields
//! that we do not use, and feeds the parser one node at a time.

use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor};
use tensorlane_base::{Context, Result, bail, error};

use super::generated::{GraphDef, SavedModel};
use super::limits;
use super::schema::{damaged, schema};

/// The fields that TensorFlow writes in nodes and our schema omits. People write nodes by hand, so
/// any other unknown field in one is reported as a mistake.
const UNUSED: [&str; 5] = [
    "debug_info",
    "experimental_debug_info",
    "experimental_type",
    "resource_handle_val",
    "variant_val",
];

/// The top-level fields that only programs write. Unknown fields in and beside them are dropped.
const GENERATED: [&str; 3] = ["library", "meta_graphs", "saved_model_schema_version"];

/// Parses a GraphDef in text format. An error gives the line where the faulty node starts.
pub fn parse_graph(text: &str) -> Result<GraphDef> {
    parse(text, &schema("GraphDef"))
}

pub fn parse_saved_model(text: &str) -> Result<SavedModel> {
    parse(text, &schema("SavedModel"))
}

fn parse<M: Message + Default>(text: &str, schema: &MessageDescriptor) -> Result<M> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut tokens = Tokens { text, at: 0 };
    let mut message = M::default();
    let mut block = String::new();
    let mut parts = 0;
    loop {
        block.clear();
        let Some(first) = tokens.clone().next() else { return Ok(message) };
        let start = first.as_ptr().addr() - text.as_ptr().addr();
        let line = || text[..start].matches('\n').count() + 1;
        copy_block(&mut tokens, schema, &mut block, &mut parts)
            .and_then(|()| encode(&block, schema))
            .and_then(|bytes| message.merge(&*bytes).map_err(|why| damaged(schema, why)))
            .context(|| format!("not a valid text {}, from line {}", schema.name(), line()))?;
    }
}

/// Copies tokens up to the end of the next outermost message.
fn copy_block(
    tokens: &mut Tokens<'_>,
    schema: &MessageDescriptor,
    block: &mut String,
    parts: &mut usize,
) -> Result<()> {
    // The message type inside each open bracket, and that of the last field name, where known.
    let mut open = Vec::<Option<MessageDescriptor>>::new();
    let mut field = None;
    let mut generated = false;
    while let Some(token) = tokens.next() {
        if token.starts_with(char::is_alphabetic) && tokens.is_at(&[":", "{", "<", "["]) {
            generated |= open.is_empty() && GENERATED.contains(&token);
            let holder = open.last().map_or(Some(schema), Option::as_ref);
            let known = holder.and_then(|holder| holder.get_field_by_name(token));
            if UNUSED.contains(&token) || (generated && holder.is_some() && known.is_none()) {
                tokens.skip_value()?;
                continue;
            }
            field = known.and_then(|field| field.kind().as_message().cloned());
        }
        block.try_reserve(token.len() + 1).map_err(|why| error!(ResourceExhausted, "{why}"))?;
        block.extend([token, " "]);
        match nesting(token) {
            // The fields in an `Any` are those of the type that it names.
            1 => open.push(field.clone().filter(|message| message.name() != "Any")),
            -1 => field = open.pop().flatten(),
            _ => {}
        }
        *parts += usize::from(token.starts_with(['{', '<', '"', '\'']));
        limits::check_size(open.len(), *parts)?;
        // A `[` counts as nesting, so a list of nodes is one block.
        if open.is_empty() && nesting(token) < 0 {
            tokens.skip_any(&[",", ";"]);
            break;
        }
    }
    Ok(())
}

fn encode(block: &str, schema: &MessageDescriptor) -> Result<Vec<u8>> {
    let message = DynamicMessage::parse_text_format(schema.clone(), block)
        // The parser quotes the token that it did not expect, which may be megabytes of weights.
        .map_err(|why| error!(InvalidArgument, "{:.200}", why.to_string()))?;
    Ok(message.encode_to_vec())
}

fn nesting(token: &str) -> isize {
    match token {
        "{" | "<" | "[" => 1,
        "}" | ">" | "]" => -1,
        _ => 0,
    }
}

/// Quoted strings, punctuation and the words between them, without space or comments.
#[derive(Clone)]
struct Tokens<'a> {
    text: &'a str,
    at: usize,
}

impl Tokens<'_> {
    fn is_at(&self, tokens: &[&str]) -> bool {
        self.clone().next().is_some_and(|token| tokens.contains(&token))
    }

    fn skip_any(&mut self, tokens: &[&str]) {
        if self.is_at(tokens) {
            self.next();
        }
    }

    /// Skips the value of a field whose name has just been read.
    fn skip_value(&mut self) -> Result<()> {
        self.skip_any(&[":"]);
        let mut depth = 0;
        while let Some(token) = self.next() {
            depth += nesting(token);
            // Adjacent string literals are one value.
            if depth <= 0 && !self.clone().next().is_some_and(|it| it.starts_with(['"', '\''])) {
                self.skip_any(&[",", ";"]);
                return Ok(());
            }
        }
        bail!(InvalidArgument, "the text ends inside a message")
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        const PUNCTUATION: &[u8] = b"{}<>[]:,;#\"'";
        loop {
            let rest = self.text[self.at..].trim_ascii_start();
            let bytes = rest.as_bytes();
            let len = match *bytes.first()? {
                b'#' => rest.find('\n'),
                quote @ (b'"' | b'\'') => {
                    let mut escaped = false;
                    let closes = |&byte: &u8| {
                        let closes = byte == quote && !escaped;
                        escaped = byte == b'\\' && !escaped;
                        closes
                    };
                    bytes[1..].iter().position(closes).map(|inside| inside + 2)
                }
                byte if PUNCTUATION.contains(&byte) => Some(1),
                _ => bytes.iter().position(|b| b.is_ascii_whitespace() || PUNCTUATION.contains(b)),
            };
            let (token, after) = rest.split_at(len.unwrap_or(rest.len()));
            self.at = self.text.len() - after.len();
            if !token.starts_with('#') {
                return Some(token);
            }
        }
    }
}
