# Makes the published figures and tables again. The same command resumes.
SWEEPER ?= sweeper
RUNS ?= ../runs/results
TABLE = $(DATA)/magic-words/gpt2-ground-truth.csv
CORPUS = $(DATA)/wikitext-2/valid.txt

ifndef DATA
$(error Add DATA=FOLDER, where the folder holds magic-words/ and wikitext-2/; see README.md)
endif

figure = $(1).png $(1).pdf $(1).csv
# Only figures and sums are kept: a report's page also lists the authors' rows.
GPT2_FILES = $(call figure,epsilon) paired_difference.csv audit.csv table.tex
PYTHIA_FILES = $(call figure,study_curves) $(call figure,transfer) study.csv study_comparisons.csv

.PHONY: all gpt2 pythia
all: gpt2 pythia

gpt2:
	$(SWEEPER) import "$(TABLE)" --out $(RUNS)/paper
	$(SWEEPER) run gpt2.yaml --pairs "$(TABLE)" --out $(RUNS)/gpt2 $(ARGS)
	$(SWEEPER) verify $(RUNS)/gpt2
	$(SWEEPER) report $(RUNS)/paper $(RUNS)/gpt2 --out $(RUNS)/report \
	  --label "the paper's search" --label "our search"
	mkdir -p gpt2
	cp $(addprefix $(RUNS)/report/,$(GPT2_FILES)) gpt2

pythia:
	$(SWEEPER) study pythia.yaml --set "pairs.corpus=$(CORPUS)" --out $(RUNS)/pythia $(ARGS)
	mkdir -p pythia
	cp $(addprefix $(RUNS)/pythia/report/,$(PYTHIA_FILES)) pythia
