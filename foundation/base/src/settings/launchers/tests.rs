use super::*;

const STEP: &str = "HOME=/h SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_SRUN_COMM_PORT=9 SLURM_PROCID=1 \
    SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)";
const SLURMS_PMI: &str = "PMI_JOBID=7.2 PMI_FD=9 PMI_RANK=1 PMI_SIZE=4";
const OPEN_MPI: &str =
    "PMIX_NAMESPACE=n PMIX_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const PRTERUN: &str = "PMIX_NAMESPACE=p PMIX_RANK=6 PMIX_VERSION=5.0.8";
const HYDRA: &str = "PMI_FD=6 PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1";
const BARE: &str = "RANK=3 WORLD_SIZE=5 MASTER_ADDR=fd00::1";
const TORCHRUN: &str = "RANK=4 WORLD_SIZE=6 MASTER_ADDR=head MASTER_PORT=7 TORCHELASTIC_RUN_ID=x";
const HAND: &str = "TENSORLANE_RANK=7";
const LAUNCH: &str = "TENSORLANE_RANK=7 TENSORLANE_LAUNCHER=l";
const ALONE: &str = "TENSORLANE_RANK=0 TENSORLANE_SIZE=1";
const BARE_ALONE: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=head";
const TERMINAL: &str = "terminal";

fn pairs(parts: &[&str]) -> impl Iterator<Item = (String, String)> {
    let words = parts.iter().flat_map(|it| it.split_whitespace());
    words.flat_map(|it| it.split_once('=')).map(|it| (it.0.into(), it.1.into()))
}

fn variables(parts: &[&str]) -> BTreeMap<String, String> {
    pairs(parts).collect()
}

/// Detects the job of a process whose ancestors each added one of `layers` of variables, outermost
/// first. The outermost ancestor is `program`.
fn detect(program: &str, layers: &[&str]) -> Detected {
    let all = variables(layers);
    let meeting = Meeting::Given { address: String::new(), secret: "".into() };
    let ours = all.contains_key(RANK).then(|| Job {
        launcher: all.get("TENSORLANE_LAUNCHER").cloned(),
        ..Job::new(7, Some(if all.contains_key(SIZE) { 1 } else { 9 }), meeting)
    });
    let process = |depth| Process {
        program: if depth == 0 { program } else { "sh" }.into(),
        variables: variables(&layers[..depth]),
        names: pairs(&layers[..depth]).map(|it| it.0).collect(),
    };
    let environment = LaunchEnvironment {
        variables: &all,
        ours,
        folder: None,
        names_interface: false,
        has_terminal: &|| layers.contains(&TERMINAL),
        ancestors: &|| (0..=layers.len()).rev().map(process).collect(),
    };
    environment.detect()
}

fn job(layers: &[&str]) -> Job {
    detect("sh", layers).job.unwrap()
}

fn refusal(layers: &[&str]) -> String {
    let Meeting::Impossible(error) = job(layers).meeting else { panic!("{layers:?} can join") };
    error.to_string()
}

#[test]
fn each_launcher_gives_its_rank_size_and_exchange() {
    let pmix = |job: &str, reconnects| Exchange::Pmix { job: job.into(), reconnects };
    let store = |address: &str| Exchange::TcpStore { address: address.into(), is_agents: false };
    let file = Exchange::File("/h/.cache/tensorlane/step-7.2-9".into());
    let port = Exchange::Pmi(PmiServer::Port { address: "h:1".into(), id: 2, local_size: 0 });
    let local = Exchange::Local("step-7.2-9".into());
    for (parts, rank, size, expected) in [
        (&[STEP][..], 1, Some(4), file.clone()),
        (&[STEP, SLURMS_PMI], 1, Some(4), file),
        (&[STEP, SLURMS_PMI, "SLURM_STEP_TASKS_PER_NODE=4"], 1, Some(4), local),
        (&[STEP, "PMIX_NAMESPACE=slurm.x SLURM_PTY_PORT=5"], 1, Some(4), pmix("slurm.x ", false)),
        (&[OPEN_MPI], 5, Some(8), pmix("n ", false)),
        (&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=8"], 5, Some(8), Exchange::Local("n ".into())),
        (&[PRTERUN], 6, None, pmix("p ", true)),
        (&[HYDRA, "FLUX_TASK_RANK=2"], 2, Some(3), Exchange::Pmi(PmiServer::Descriptor(6))),
        (&["PMI_PORT=h:1 PMI_ID=2"], 2, None, port),
        (&[BARE], 3, Some(5), store("[fd00::1]:29500")),
        (&[TORCHRUN], 4, Some(6), store("head:7")),
    ] {
        let job = job(&[&parts.join(" ")]);
        let Meeting::Launched { exchange, .. } = job.meeting else { panic!("{parts:?}") };
        assert_eq!((job.rank, job.size, exchange), (rank, size, expected));
    }
}

#[test]
fn of_any_two_launchers_the_inner_one_counts() {
    let all = [STEP, OPEN_MPI, PRTERUN, HYDRA, "PMI_PORT=h:1 PMI_ID=0", BARE, TORCHRUN, LAUNCH];
    for (outer, inner) in all.iter().flat_map(|outer| all.map(|inner| (*outer, inner))) {
        let nested = job(&[outer, inner]);
        let alone = job(&[inner]);
        assert_eq!((nested.rank, nested.size), (alone.rank, alone.size), "{inner} in {outer}");
    }
    assert!(refusal(&[STEP, "PALS_RANKID=1"]).starts_with("PALS_RANKID=1"));
    assert_eq!(job(&["PALS_RANKID=1", TORCHRUN]).rank, 4);
}

#[test]
fn a_daemon_is_inside_the_launchers_whose_variables_it_hands_on() {
    for (daemon, parts, rank) in [
        ("slurmstepd", [LAUNCH, STEP], 1),
        ("slurmstepd", [TORCHRUN, STEP], 1),
        ("slurmstepd", [BARE, STEP], 1),
        ("slurmstepd", ["PALS_RANKID=1", STEP], 1),
        ("hydra_pmi_proxy", [OPEN_MPI, HYDRA], 2),
        ("orted", [STEP, OPEN_MPI], 5),
    ] {
        assert_eq!(detect(daemon, &[&parts.join(" ")]).job.unwrap().rank, rank, "{parts:?}");
    }
}

#[test]
fn variables_set_by_hand_count_in_a_wrapper_and_around_a_single_task() {
    let single = format!("{STEP} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1");
    let rank = |layers: &[&str]| detect("slurmstepd", layers).job.unwrap().rank;
    assert_eq!(rank(&[&format!("{STEP} {HAND}")]), 7);
    assert_eq!(rank(&[&format!("{single} {BARE}")]), 3);
    assert_eq!([rank(&[HAND, &single]), rank(&[HAND, TORCHRUN])], [7, 4]);
}

#[test]
fn a_world_of_one_gives_way_to_a_daemon_that_may_have_handed_it_on() {
    let size = |program, parts: [&str; 2]| detect(program, &[&parts.join(" ")]).job.unwrap().size;
    assert_eq!(size("slurmstepd", [ALONE, STEP]), Some(4));
    assert_eq!(size("hydra_pmi_proxy", [ALONE, HYDRA]), Some(3));
    assert_eq!(size("slurmstepd", [STEP, ALONE]), Some(1));
    assert_eq!(size("mpirun", [ALONE, OPEN_MPI]), Some(1));
}

#[test]
fn a_wrapper_can_make_a_launchers_tasks_part_of_a_larger_job() {
    let size = |program, parts: [&str; 2]| detect(program, &[&parts.join(" ")]).job.unwrap().size;
    assert_eq!([size("slurmstepd", [STEP, BARE]), size("mpiexec", [BARE, HYDRA])], [Some(5); 2]);
    assert_eq!(
        [size("prterun", [PRTERUN, BARE]), size("prterun", [PRTERUN, BARE_ALONE])],
        [Some(5), None]
    );
}

#[test]
fn a_wrapper_can_translate_an_unsupported_launchers_variables() {
    for outer in ["", STEP] {
        assert_eq!(job(&[&format!("{outer} PALS_RANKID=3 {BARE}")]).size, Some(5));
        assert_eq!(job(&[&format!("{outer} PALS_RANKID=0 {BARE_ALONE}")]).size, Some(1));
    }
    assert!(refusal(&[&format!("PALS_RANKID=3 {BARE_ALONE}")]).starts_with("PALS_RANKID=3"));
    assert!(refusal(&[BARE, "PALS_RANKID=3"]).starts_with("PALS_RANKID=3"));
}

#[test]
fn signs_of_several_ranks_count_inside_a_launcher_of_one_and_not_around_it() {
    let step = format!("{STEP} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1");
    let launch = format!("{LAUNCH} {ALONE}");
    for single in [&step, &launch, "PMIX_NAMESPACE=p PMIX_RANK=0", BARE_ALONE] {
        let error = job(&[single, "HOROVOD_SIZE=2"]).not_alone.unwrap();
        assert!(error.to_string().starts_with("HOROVOD_SIZE=2"), "{single}");
        assert!(job(&["HOROVOD_SIZE=2", single]).not_alone.is_none(), "{single}");
    }
    let not_alone = |layers: &[&str]| detect("slurmstepd", layers).job.unwrap().not_alone;
    assert!(not_alone(&[&format!("{step} RANK=0 WORLD_SIZE=2")]).is_some());
    assert!(not_alone(&[&format!("{OPEN_MPI} {step}")]).is_none());
    assert!(not_alone(&[&step, "RANK=0"]).is_none() && not_alone(&[ALONE, "RANK=1"]).is_none());
    assert!(refusal(&[TERMINAL, STEP, "SLURM_PTY_PORT=5 RANK=1"]).starts_with("RANK=1"));
}

#[test]
fn an_mpi_singleton_is_no_launcher() {
    let singleton = "OMPI_MCA_ess=singleton PMIX_NAMESPACE=240254977 PMIX_RANK=0";
    assert!(detect("sh", &[singleton]).job.is_none());
    assert_eq!([job(&[STEP, singleton]).rank, job(&[singleton, PRTERUN]).rank], [1, 6]);
}

#[test]
fn pytorchs_rank_is_inherited_only_from_a_launcher_outside() {
    let inherits = |layers: &[&str]| detect("slurmstepd", layers).inherits_torch_rank;
    assert!(inherits(&[BARE, HYDRA]) && inherits(&[&format!("{TORCHRUN} {STEP}")]));
    assert!(inherits(&[&format!("{BARE_ALONE} {STEP}")]));
    assert!(!inherits(&[HYDRA, BARE]) && !inherits(&[&format!("{STEP} {BARE} WORLD_SIZE=4")]));
    assert!(inherits(&[&format!("{BARE} {STEP}")]));
}

#[test]
fn a_batch_script_an_interactive_shell_or_a_lone_rank_is_in_no_job() {
    for parts in [
        &["SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 MASTER_ADDR=head"][..],
        &[STEP, "SLURM_STEP_ID=4294967290"],
        &[TERMINAL, STEP, "SLURM_PTY_PORT=5"],
        &[TERMINAL, STEP, "SLURM_PTY_PORT=5", SLURMS_PMI],
        &["RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"],
        &["RANK=captain LOCAL_RANK=-1"],
        &["FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1"],
    ] {
        assert!(detect("sh", parts).job.is_none(), "{parts:?}");
    }
}

#[test]
fn any_other_sign_of_a_launcher_or_a_number_that_cannot_be_is_named() {
    for sign in ["ALPS_APP_PE=0", "PMI_CONTROL_PORT=7,8", "PMI_RANK=0", "WORLD_SIZE=2", "RANK=0"] {
        assert!(refusal(&[sign]).starts_with(sign));
    }
    for wrong in ["PMI_RANK=3", "PMI_SIZE=0", "PMI_FD=1", "PMI_FD=x"] {
        assert!(refusal(&[HYDRA, wrong]).starts_with(wrong));
    }
    assert!(refusal(&[BARE, "MASTER_PORT=65536"]).starts_with("MASTER_PORT=65536"));
}
