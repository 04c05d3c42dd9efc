// Assertions for the test programs, in C and C++. One that fails ends the process.

#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <tensorlane.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

#define EXPECT(condition) expect((condition), #condition, __FILE__, __LINE__)
#define OK(call) expect((call) == TL_OK, #call, __FILE__, __LINE__)
// The message must have `words`, and start with the name of the function.
#define FAILS(call, status, words) expect_failure((call), status, words, #call, __FILE__, __LINE__)
#define REFUSED(call, words) expect_failure((call), TL_INVALID_ARGUMENT, words, #call, __FILE__, __LINE__)

static inline void expect(bool holds, const char *text, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\nthe last error is: %s\n", file, line, text, tl_error_message());
        _exit(70);
    }
}

static inline void expect_failure(tl_status status, tl_status expected, const char *words, const char *call,
                                  const char *file, int line) {
    const char *message = tl_error_message();
    size_t name = strcspn(call, "(");
    if (status != expected || !strstr(message, words) || strncmp(message, call, name) != 0 || message[name] != ':') {
        fprintf(stderr, "%s:%d: %s\nshould give %s with \"%s\"\nbut gave %s, and the last error is: %s\n", file, line,
                call, tl_status_name(expected), words, tl_status_name(status), message);
        _exit(70);
    }
}

// Each program has a list of these. programs.py reads their names from its source.
struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(name) {#name, name}

#define RUN_SCENARIO(scenarios, argc, argv) run_scenario(scenarios, LENGTH(scenarios), argc, argv)

static inline void run_scenario(const struct scenario *scenarios, size_t count, int argc, char **argv) {
    EXPECT(argc == 2);
    size_t index = 0;
    while (index < count && strcmp(scenarios[index].name, argv[1]) != 0) {
        index++;
    }
    EXPECT(index < count);
    scenarios[index].run();
    // One write, which a launcher does not mix with another rank's.
    EXPECT(write(STDOUT_FILENO, "finished\n", 9) == 9);
}

#endif
