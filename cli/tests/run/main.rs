//! `vmpool run`, with small C programs on the imitation driver. No GPU is involved.

#[path = "../common/mod.rs"]
mod common;
mod control;
mod rig;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;

use common::{Desk, output};
use rig::{notes, run};

/// A test for each of these cases of the program `linked`, with the words that come before it.
macro_rules! cases {
    ($($name:ident $($flag:literal)*;)*) => {$(
        #[test]
        fn $name() {
            notes(&mut run(&Desk::new(), &[$($flag,)* "linked", stringify!($name)]));
        }
    )*};
}

cases! {
    every_kind_comes_from_the_pool;
    other_memory_and_errors_are_the_drivers;
    a_sticky_error_shows_in_later_calls;
    only_a_plain_free_of_a_plain_block_waits;
    no_late_write_reaches_the_next_owner "--limit=64MiB";
    each_thread_has_its_own_null_stream "--limit=64MiB";
    a_block_may_outlive_its_stream;
    queries_describe_the_block;
    the_cache_is_free_and_the_driver_can_have_it;
    the_host_makes_up_for_the_limit "--limit=64MiB" "--overflow=32MiB";
    only_ordinary_mempools_are_served;
    a_capture_gets_the_drivers_memory_and_rules;
    a_mempools_trim_does_not_wait;
    a_shortage_waits_for_no_other_device;
    a_wait_holds_up_no_other_context;
    a_free_on_another_devices_stream_spares_a_capture;
    a_free_beside_a_capture_waits_for_a_peer_whose_card_is_full;
    a_capture_is_forgotten_with_its_context;
    threads_ruin_no_capture;
    a_reset_frees_plain_blocks_and_a_new_pool_follows;
    a_stream_ordered_block_survives_a_reset;
    a_reset_after_a_fault_leaves_only_stream_ordered_blocks;
    a_pool_ends_with_its_context;
    a_pool_ends_with_a_detached_context;
    one_context_can_have_the_cache_of_another "--limit=1024GiB";
    peers_reach_blocks_of_before_and_after;
    a_mempool_is_opened_to_a_peer_before_its_first_block;
    a_peer_reaches_a_mempools_blocks_after_a_reset;

    freed_memory_goes_back_though_the_program_stays_busy;
    an_idle_program_keeps_only_its_release_threshold;
    a_loop_of_allocations_and_frees_stops_asking_the_driver;
    a_mempool_reserves_what_it_has_used_until_a_wait_or_a_trim;
    the_limit_is_the_size_of_the_card "--limit=64MiB";
    the_limit_binds_memory_that_the_program_maps_itself "--limit=64MiB";
    the_limit_binds_all_contexts_of_a_device_together "--limit=64MiB";
    the_limit_holds_during_a_capture "--limit=64MiB";
    what_has_survived_a_reset_goes_back_as_it_is_freed;

    the_buffers_of_nccl_and_ucx_stay_the_drivers;
    an_old_ucx_gets_the_drivers_memory_from_then_on;

    processes_share_blocks_by_legacy_handles;
    an_import_that_ends_after_a_reset_touches_no_dead_context;
    a_child_can_have_what_its_parent_has_freed "env" "IMITATION_SHARED_CARD=card";

    a_rectangle_must_end_within_its_block;
    a_copy_between_cards_can_be_captured_and_a_free_waits_for_it;
    sync_memops_makes_synchronous_calls_on_its_block_wait;

    a_free_that_waits_holds_up_no_capture;
    a_wait_for_memory_holds_up_no_peer_and_no_capture "--limit=64MiB";
    a_free_beside_a_capture_needs_no_room;
    a_capture_ends_though_another_thread_destroys_its_stream;
    a_free_spares_a_recapture;
    a_sweep_joins_no_streams;
    a_child_joins_no_per_thread_streams;
    a_child_joins_no_streams;
    a_trim_spares_another_contexts_capture;
    the_program_gets_a_signal_that_it_waits_for;
}

#[test]
fn a_program_that_opens_the_driver_is_caught_however_it_finds_functions() {
    assert_eq!(notes(&mut run(&Desk::new(), &["opened"])), "");
}

#[test]
fn dlsym_still_searches_from_its_caller() {
    assert_eq!(notes(&mut run(&Desk::new(), &["scopes"])), "");
}

#[test]
fn the_limit_is_kept_and_named_once() {
    let case = ["--limit", "64MiB", "linked", "scattered_memory_fits_up_to_the_limit"];
    let notes = notes(&mut run(&Desk::new(), &case));
    assert_eq!(notes.matches("the pool's limit is 64.00 MiB").count(), 1, "{notes}");
}

#[test]
fn a_copy_or_fill_that_is_longer_than_its_block_is_refused_as_without_the_pool() {
    let case = "a_copy_or_fill_that_is_longer_than_its_block_is_refused";
    notes(&mut run(&Desk::new(), &["linked", case]));
    notes(&mut run(&Desk::new(), &["env", "-u", "VMPOOL_RUN", "linked", case]));
}

#[test]
fn cards_copy_to_each_other_with_no_peer_access_and_even_with_no_link() {
    let case = "cards_copy_to_each_other_with_no_peer_access";
    notes(&mut run(&Desk::new(), &["linked", case]));
    notes(&mut run(&Desk::new(), &["env", "IMITATION_UNLINKED=1", "linked", case]));
}

#[test]
fn a_process_without_the_variable_is_left_to_the_driver() {
    notes(&mut run(&Desk::new(), &["env", "-u", "VMPOOL_RUN", "linked", "the_driver_serves_all"]));
}

#[test]
fn compute_sanitizer_gets_the_drivers_memory_and_one_line_says_so() {
    let sanitizer = "NV_SANITIZER_INJECTION_PORT_BASE=1";
    let said =
        notes(&mut run(&Desk::new(), &["env", sanitizer, "linked", "the_driver_serves_all"]));
    assert!(said.contains("compute-sanitizer") && said.lines().count() == 1, "{said}");
}

#[test]
fn nccl_registers_no_buffer_unless_the_user_asks() {
    let desk = Desk::new();
    let mut command = run(&desk, &["printenv", "NCCL_GRAPH_REGISTER", "NCCL_LOCAL_REGISTER"]);
    command.env_remove("NCCL_GRAPH_REGISTER").env("NCCL_LOCAL_REGISTER", "1");
    assert_eq!(output(&mut command).1, "0\n1\n");
}

#[test]
fn a_size_may_be_a_percentage_of_the_card() {
    let desk = Desk::new();
    // The card has 80 GiB.
    notes(&mut run(&desk, &["--limit=0.078125%", "linked", "the_limit_is_the_size_of_the_card"]));
    desk.fails(&["run", "--limit=50%", "true"], 2, "--limit is a percentage, but there is no GPU");
}

#[test]
fn a_pool_that_cannot_open_leaves_the_program_to_the_driver() {
    let desk = Desk::new();
    fs::create_dir(desk.path("gone")).unwrap();
    let script = "rmdir gone && linked the_driver_serves_all";
    let notes = notes(&mut run(&desk, &["--trace", "gone/run.trace", "sh", "-c", script]));
    assert!(notes.contains("device 0 is left to the driver: cannot write"), "{notes}");
}

#[test]
fn the_report_comes_once_for_each_pool_and_only_if_asked_for() {
    let desk = Desk::new();
    assert_eq!(notes(&mut run(&desk, &["linked", "allocate_a_little"])), "");
    let report = notes(&mut run(&desk, &["--report", "linked", "allocate_a_little"]));
    assert_eq!(report.matches("device 0").count(), 1, "{report}");
    assert!(report.contains("3 from the pool, 0 left to the driver"), "{report}");
    assert!(report.contains("6.00 MiB live, 8.00 MiB held"), "{report}");
    let report = notes(&mut run(&desk, &["--report", "linked", "a_pool_ends_with_its_context"]));
    assert_eq!(report.matches("1 from the pool").count(), 2, "{report}");
}

#[test]
fn each_process_device_and_context_records_a_trace_that_replays() {
    let desk = Desk::new();
    let script = "cd / && linked allocate_a_little && exec linked $0";
    for case in ["peers_reach_blocks_of_before_and_after", "a_pool_ends_with_its_context"] {
        notes(&mut run(&desk, &["--trace", "run.trace", "sh", "-c", script, case]));
    }
    let peak = |name: &str| desk.json(&["replay", name])["peak_live_bytes"].as_u64().unwrap();
    for name in ["run.trace", "run.context2.trace", "run.device1.trace"] {
        assert_eq!(peak(name), 1 << 30, "{name}");
    }
    let names = fs::read_dir(desk.path("")).unwrap().map(|it| it.unwrap().file_name());
    let names = names.map(|it| it.into_string().unwrap()).filter(|it| it.starts_with("run.pid"));
    assert_eq!(names.map(|name| peak(&name)).collect::<Vec<_>>(), [6 << 20; 2]);
}

#[test]
fn arguments_output_exit_codes_and_signals_are_the_programs() {
    let desk = Desk::new();
    let script = r#"printf '%s|' "$@"; echo note >&2; exit 42"#;
    let arguments = ["--report", "--", "sh", "-c", script, "sh", "--limit", "--", "a b"];
    assert_eq!(
        output(&mut run(&desk, &arguments)),
        (Some(42), "--limit|--|a b|".into(), "note\n".into())
    );
    assert_eq!(output(&mut run(&desk, &["echo", "--help", "me"])).1, "--help me\n");
    for (name, number) in [("TERM", libc::SIGTERM), ("PIPE", libc::SIGPIPE)] {
        let status = run(&desk, &["sh", "-c", &format!("kill -{name} $$")]).status().unwrap();
        assert_eq!(status.signal(), Some(number));
    }
    let script = r#"trap '' PIPE; exec "$0" run sh -c 'kill -PIPE $$; echo alive'"#;
    let mut ignoring = run(&desk, &["sh", "-c", script, env!("CARGO_BIN_EXE_vmpool")]);
    assert_eq!(output(&mut ignoring).1, "alive\n");
}

#[test]
fn other_preloads_stay_and_an_inner_run_replaces_the_outer() {
    let desk = Desk::new();
    let inner = [env!("CARGO_BIN_EXE_vmpool"), "run", "sh", "-c"];
    let script = "linked every_kind_comes_from_the_pool && echo $LD_PRELOAD";
    let mut command = run(&desk, &[&["--limit=2MiB", "--report"], &inner[..], &[script]].concat());
    let (code, list, notes) = output(command.env("LD_PRELOAD", "libm.so.6 libdl.so.2"));
    assert_eq!((code, &*notes), (Some(0), ""));
    assert!(list.starts_with("libm.so.6:libdl.so.2:/") && list.matches(':').count() == 2, "{list}");
}

#[test]
fn address_sanitizer_is_told_to_accept_the_library_and_keeps_its_options() {
    let desk = Desk::new();
    let mut command = run(&desk, &["printenv", "ASAN_OPTIONS"]);
    let options = output(command.env("ASAN_OPTIONS", "detect_leaks=0")).1;
    assert_eq!(options, "verify_asan_link_order=0:detect_leaks=0\n");
}

#[test]
fn the_library_is_kept_whole_in_a_private_folder_that_the_loader_can_name() {
    let desk = Desk::new();
    let try_with = |cache: &str, temporary: &str| {
        let mut command = run(&desk, &["printenv", "LD_PRELOAD"]);
        output(command.env("XDG_CACHE_HOME", desk.path(cache)).env("TMPDIR", desk.path(temporary)))
    };
    let (_, library, _) = try_with("cache", "tmp");
    fs::write(library.trim(), "cut short").unwrap();
    assert_eq!(try_with("cache", "tmp"), (Some(0), library, String::new()));

    for (folder, mode) in [("cache/vmpool/run", 0o1777), ("cache", 0o777)] {
        fs::set_permissions(desk.path("cache/vmpool/run"), Permissions::from_mode(0o700)).unwrap();
        fs::set_permissions(desk.path(folder), Permissions::from_mode(mode)).unwrap();
        assert!(try_with("cache", "tmp").1.contains("/tmp/vmpool-"), "{folder}");
    }
    let (code, _, error) = try_with("cache", "a space");
    assert_eq!(code, Some(3));
    assert!(
        error.contains("other users can write") && error.contains("a space or a colon"),
        "{error}"
    );
}

#[test]
fn bad_input_is_refused_before_the_program_starts() {
    let desk = Desk::new().with("train.py", "");
    for (arguments, cause) in [
        (&[][..], "<PROGRAM>"),
        (&["train.py"], "put ./ or its interpreter before the name"),
        (&["no-such-program"], "cannot run no-such-program: No such file"),
        (&["--limt", "1G", "echo"], "unexpected argument '--limt'"),
        (&["--limit", "1M", "echo"], "at least 2.00 MiB"),
        (&["--limit", "much", "echo"], "such as 8GiB"),
        (&["--limit=x%", "echo"], "a percentage such as 50%"),
        (&["--limit=0%", "echo"], "at least 2.00 MiB"),
        (&["--trace", "no/folder.trace", "echo"], "no/folder.trace: No such file"),
        (&["--trace", ".", "echo"], "is a directory"),
    ] {
        let (code, printed, error) = output(&mut run(&desk, arguments));
        assert_eq!((code, &*printed), (Some(2), ""), "{arguments:?}: {error}");
        assert!(error.contains(cause), "{arguments:?}: {error}");
    }
}
