//! `tensorlane bench`: times transfers, collectives and links, and verifies their data.

mod accept;
mod args;
mod figures;
mod files;
mod kinds;
mod measure;
mod perftest;
mod plan;
mod report;
mod results;
mod session;
mod sizes;
mod sweep;

use std::process::ExitCode;
use std::time::Duration;

use tensorlane::World;
use tensorlane_base::{Result, complain, ensure, error};

pub use self::args::Args;
use self::files::Files;
use self::kinds::Bench;
use self::plan::{Plan, Team};
use self::results::{Figures, Format, Results, Row, Run, csv};
use self::session::Session;
use crate::exchange::Exchange;
use crate::invocation::usage_error;
use crate::job::{self, Device};
use crate::links;
use crate::output::plain;
use crate::roster::Roster;

/// How long the other ranks leave a wrong flag to rank 0. Most launchers have ended them by then.
const FIRST_WORD: Duration = Duration::from_secs(3);

enum Task {
    Sweeps(Vec<Plan>),
    Links(links::Options),
    Accept(accept::Options),
}

pub fn main(args: &Args) -> Result<ExitCode> {
    or_usage_error(args.check_flags().and(args.tolerance()));
    if args.bench == Bench::Show {
        return show(args).map(|()| ExitCode::SUCCESS);
    }
    let task = or_usage_error(task(args, args.job.size()?));
    args.job.run(|world, _| run(args, &task, world))
}

fn or_usage_error<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        if !job::Args::is_first().unwrap_or(true) {
            std::thread::sleep(FIRST_WORD);
        }
        usage_error(&plain(&error.to_string()))
    })
}

fn task(args: &Args, size: usize) -> Result<Task> {
    ensure!(size >= 2, InvalidArgument, "a benchmark needs at least two ranks");
    Ok(match args.bench {
        Bench::Links => Task::Links(args.link_options()?),
        Bench::Accept => Task::Accept(accept::Options {
            budget: args.budget()?,
            pair: args.named_pairs(size)?.pop(),
            links: args.link_options()?,
        }),
        _ => Task::Sweeps(args.plans(size)?),
    })
}

fn format(args: &Args) -> Format {
    match args.bench {
        _ if args.json => Format::Json,
        bench if args.csv => Format::Csv(csv::columns(bench != Bench::Links, !bench.is_sweep())),
        _ => Format::Table,
    }
}

fn run(args: &Args, task: &Task, world: &World) -> Result<()> {
    let exchange = Exchange::new(world);
    let roster = Roster::gather(&exchange)?;
    let plans = if let Task::Sweeps(plans) = task { &plans[..] } else { &[] };
    let team = plans.first().map(|plan| exchange.decide(|| Ok(plan.team(&roster)))).transpose()?;
    // Whichever rank cannot start, rank 0 alone says why.
    let (files, results) =
        match exchange.agree(prepare(args, plans, team.as_ref(), &exchange, &roster))? {
            Ok(prepared) => prepared,
            Err(error) => {
                world.barrier()?;
                return if exchange.is_root() {
                    Err(error!(Unavailable, "{}", plain(&error.to_string())))
                } else {
                    Ok(())
                };
            }
        };
    let mut session = Session::new(&exchange, &roster, results);
    let mut diagnosis = Vec::new();
    let save = |session: &Session<'_>, diagnosis: &[String]| {
        files.write(&session.results, Some(&roster), diagnosis, false)
    };
    let outcome = match (task, &team) {
        (Task::Links(options), _) => links::networks(&exchange, &roster)
            .and_then(|networks| session.measure_links(&networks, *options)),
        (Task::Accept(options), _) => accept::run(&mut session, options, &save, &mut diagnosis),
        (_, Some(team)) => plans.iter().try_for_each(|plan| session.sweep(plan, team)),
        (_, None) => Ok(()),
    };
    let results = &mut session.results;
    if let Err(error) = &outcome
        && exchange.is_root()
    {
        // What has been measured is kept. The error that ended the run matters more than another.
        if results.printer.has_printed() || files.report.is_some() {
            let _ = results.fail(error.to_string()).and(results.printer.finish());
            let _ = files.write(results, Some(&roster), &diagnosis, true);
        }
    }
    outcome?;
    let verdict = if exchange.is_root() {
        conclude(results, &files, Some(&roster), &diagnosis)
    } else {
        Ok(())
    };
    // Rank 0 fails last, so that no launcher ends it before it has printed.
    world.barrier().and(verdict)
}

fn prepare(
    args: &Args,
    plans: &[Plan],
    team: Option<&Team>,
    exchange: &Exchange<'_>,
    roster: &Roster,
) -> Result<(Files, Results)> {
    let world = exchange.world();
    if plans.iter().any(|it| it.device == Device::Gpu)
        && team.is_some_and(|it| it.members.contains(&world.rank()))
    {
        world.gpu()?;
    }
    if !exchange.is_root() {
        return Ok((Files::default(), Results::new(format(args), None)));
    }
    let (files, baseline) = Files::open(args, &args.overlay)?;
    let results = Results::new(format(args), baseline);
    if args.bench == Bench::Links {
        // One rank of each host has a source and a destination.
        let bytes = 2 * args.link_options()?.most_bytes.unwrap_or(0);
        roster.check_memory(roster.hosts.iter().map(|ranks| (ranks[0], bytes)))?;
    }
    let mut planned = Vec::new();
    for (plan, team) in plans.iter().zip(team.iter().cycle()) {
        plan.check(team, roster)?;
        planned.extend(plan.sizes.iter().map(|&bytes| Row::planned(plan, team, roster, bytes)));
    }
    results.check_baseline_has(&planned, args.bench == Bench::Links)?;
    Ok((files, results))
}

/// Prints the findings and writes the files. It fails if the verdict is bad.
fn conclude(
    results: &mut Results,
    files: &Files,
    roster: Option<&Roster>,
    diagnosis: &[String],
) -> Result<()> {
    results.printer.finish()?;
    results.printer.findings(&results.findings())?;
    files.write(results, roster, diagnosis, true)?;
    let verdict = results.verdict();
    if let Some(line) = verdict.as_ref().ok().filter(|it| !it.is_empty()) {
        results.printer.paragraph(&format!("Passed: {line}."))?;
    }
    if let Some(path) = files.report.as_ref().filter(|_| !diagnosis.is_empty()) {
        complain(format_args!("the report is in {path:?}"));
    }
    verdict.map(drop).map_err(|line| error!(Unavailable, "{}", plain(&line)))
}

/// The first file is the run, and the others are drawn beside it. All are printed.
fn show(args: &Args) -> Result<()> {
    let Run { name, records } = Run::read(&args.files[0])?;
    let (files, baseline) = Files::open(args, &[&args.files[1..], &args.overlay].concat())?;
    let mut results = Results::new(format(args), baseline);
    results.run.name = name;
    let mut links = Vec::new();
    let mut timings = Vec::new();
    let mut failures = Vec::new();
    for record in records {
        match record.figures {
            Figures::Link(link) => links.push(link),
            Figures::Timing(row) => timings.push(row),
            Figures::Failure(failure) => failures.push(failure.error),
        }
    }
    results.add_links(links)?;
    timings.into_iter().try_for_each(|row| results.add(row))?;
    failures.into_iter().try_for_each(|error| results.fail(error))?;
    for run in &files.overlays()[..args.files.len() - 1] {
        results.printer.other_run(run)?;
    }
    conclude(&mut results, &files, None, &[])
}
