colld_test(diagnosis SOURCES test_diagnosis.c LIBRARIES colld_diagnosis LABEL unit)
