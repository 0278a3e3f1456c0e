#include "tests/plan/expect.h"

void expect_outcome(const struct scenario *scenario, const struct outcome *outcome,
                    enum verdict verdict)
{
    if (outcome->verdict == verdict)
        return;
    char text[ERROR_TEXT_SIZE] = "";
    scenario_describe(scenario, text, sizeof text);
    fail_msg("%s\nexpected: %s\nfound: %s: %s", text, verdict_name(verdict),
             verdict_name(outcome->verdict), outcome->text);
}

uint64_t sweep_seed(const struct sweep *sweep)
{
    return hash_mix(0, sweep->runs);
}

void sweep_prove(struct sweep *sweep, const struct scenario *scenario)
{
    struct outcome outcome;
    simulate(scenario, &outcome);
    expect_outcome(scenario, &outcome, VERDICT_CORRECT);
    sweep->runs++;
    for (int tally = 0; tally < TALLY_COUNT; tally++)
        sweep->tallies[tally] += outcome.tallies[tally];
}

void sweep_finish(const struct sweep *sweep, unsigned tally_bits)
{
    print_message("%llu scenarios, %llu output blocks\n", (unsigned long long)sweep->runs,
                  (unsigned long long)sweep->tallies[TALLY_BLOCKS]);
    tally_bits |= 1U << TALLY_BLOCKS;
    for (int tally = 0; tally < TALLY_COUNT; tally++)
        if (tally_bits >> tally & 1 && !sweep->tallies[tally])
            fail_msg("no scenario added to tally %d", tally);
}
