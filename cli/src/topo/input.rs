//! Reads another machine's hwloc XML. hwloc can crash on a damaged file, so a child process parses
//! it.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::thread;

use tensorlane_base::{Report, Result, ensure, error};
use tensorlane_formats::read_text;
use tensorlane_topology::{Allowance, Machine, read_xml};

use crate::{invocation, output};

/// The XML of the largest machines is a few megabytes.
const MAX_BYTES: usize = 64 << 20;

pub fn read(path: &Path) -> Result<(Machine, Allowance)> {
    let text = read_text(path, MAX_BYTES)?;
    // Without libxml2, hwloc rejects comments, a byte-order mark and CRLF line endings.
    let after = |part: &'_ str| part.split_once("-->").map_or("", |it| it.1).to_owned();
    let text: String = format!("-->{text}").split("<!--").map(after).collect();
    let root = text.find("<topology").map(|at| text[at..].replace("\r\n", "\n"));
    let advice = "make one with hwloc 2's `lstopo FILE.xml`";
    let xml = root.ok_or_else(|| error!(InvalidArgument, "this is not hwloc's XML; {advice}"))?;
    ensure!(xml.contains("</topology>"), InvalidArgument, "the file is cut short");

    let program = invocation::program()?;
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).args(["topo", "--convert"]).env("HWLOC_XML_VERBOSE", "1");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let stdin = child.stdin.take();
    // If the child stops reading, its output says why.
    thread::spawn(move || stdin.map(|mut it| it.write_all(xml.as_bytes())));
    let outcome = child.wait_with_output()?;
    let crash =
        || error!(InvalidArgument, "it is damaged, and hwloc ended with {}", outcome.status);
    let answer: Result<Result<_, Report>, _> = serde_json::from_slice(&outcome.stdout);
    answer.map_or_else(|_| Err(crash()), |answer| answer.map_err(Into::into)).map_err(|error| {
        let said = String::from_utf8_lossy(&outcome.stderr);
        let hint = said
            .lines()
            .find(|line| !line.contains("without DTD"))
            .map(|line| format!(" ({})", output::plain(line.trim())));
        error!(InvalidArgument, "{error}{}; {advice}", hint.unwrap_or_default())
    })
}

/// The child process: converts XML on standard input to JSON on standard output.
pub fn convert() -> Result<ExitCode> {
    let answer = read_xml(&io::read_to_string(io::stdin())?).map_err(|error| Report::from(&error));
    output::print(serde_json::json!(answer)).map(|()| ExitCode::SUCCESS)
}
